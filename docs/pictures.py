"""Copy the README's pictures out of the committed notebooks. `make notebooks` runs this."""

import base64
from pathlib import Path

from rgpr_lab.runner.notebooks.catalogue import notebooks
from rgpr_lab.runner.report.notebook_page import cover

for name, notebook in notebooks().items():
    for tag, file in {"cover": "toy.png", "gallery": f"gallery/{name}.png"}.items():
        if picture := cover(notebook.path, tag):
            (Path(__file__).parent / file).write_bytes(base64.b64decode(picture.data["image/png"]))
