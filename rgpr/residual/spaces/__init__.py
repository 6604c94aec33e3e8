"""What the kernel sees at the taps: one file for each value of RGPR's `taps`."""

from rgpr.residual.spaces.radial import Radial
from rgpr.residual.spaces.raw import Raw
from rgpr.residual.spaces.space import Space
from rgpr.residual.spaces.standardized import Standardized
from rgpr.residual.spaces.whitened import Whitened

SPACES: dict[str, type[Space]] = {
    "raw": Raw,
    "standardized": Standardized,
    "whitened": Whitened,
    "radial": Radial,
}
