"""Taking over every dropout in a forward pass, those inside LSTMs and attention included."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from rgpr.intake.network.running import RECURRENT

Mask: TypeAlias = Callable[[Tensor, float, bool], Tensor | None]
"""Given a tensor, its rate and whether whole channels go: booleans that keep, or None for all."""

_CHANNEL_WISE = ("dropout1d", "dropout2d", "dropout3d", "feature_dropout", "feature_alpha_dropout")
_ELEMENT_WISE = ("dropout", "alpha_dropout")
_SELU_LIMIT = -1.7580993408473766
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Masking(TorchFunctionMode):
    """In this block every dropout uses the masks that `mask` gives. By default it drops nothing.

    Attributes:
        packs: Whether the network has packed a sequence, whose rows then share one axis unevenly.
    """

    packs = False

    def __init__(self, mask: Mask = lambda *_: None) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").removesuffix("_"), kwargs or {}
        if name in _ELEMENT_WISE or name in _CHANNEL_WISE:
            return self._drop(args[0], args[1] if args[1:] else kwargs["p"], name)
        if name in RECURRENT:
            return self._recurrent(func, *args)
        if name == "scaled_dot_product_attention":
            return self._attention(func, dict(zip(_ATTENTION, args, strict=False)) | kwargs)
        if name == "multi_head_attention_forward":
            return self._multi_head(func, _MULTI_HEAD.bind(*args, **kwargs).arguments)
        self.packs |= name == "_pack_padded_sequence"
        return func(*args, **kwargs)

    def _drop(self, x: Tensor, p: float, kind: str = "dropout") -> Tensor:
        keep = self._mask(x, p, kind in _CHANNEL_WISE) if p else None
        if keep is None:
            return x
        if p == 1:
            return x * keep.to(x)
        if "alpha" not in kind:
            return x * (keep / (1 - p)).to(x)
        scale: float = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5
        return scale * (x.where(keep.to(x.device), _SELU_LIMIT) - p * _SELU_LIMIT)

    def _recurrent(self, func: Any, x: Tensor, *args: Any) -> Any:
        """Run one layer at a time, with dropout between them."""
        sizes = () if isinstance(args[2], bool) else args[:1]  # A packed sequence has batch sizes.
        hidden, weights, bias, layers, p, _, *rest = args[len(sizes) :]
        if layers == 1 or p == 0:
            return func(x, *args)
        if isinstance(hidden, Tensor):
            states: Any = hidden.chunk(layers)
        else:  # An LSTM has two states.
            states = zip(*(each.chunk(layers) for each in hidden), strict=True)
        step, finals = len(weights) // layers, []
        for layer, state in enumerate(states):
            if layer and sizes:
                padded, lengths = rnn.pad_packed_sequence(rnn.PackedSequence(x, *sizes))
                x = rnn.pack_padded_sequence(self._drop(padded, p), lengths).data
            elif layer:
                x = self._drop(x, p)
            own = weights[layer * step : (layer + 1) * step]
            x, *final = func(x, *sizes, state, own, bias, 1, 0.0, False, *rest)
            finals.append(final)
        return x, *map(torch.cat, zip(*finals, strict=True))

    def _attention(self, func: Any, given: dict[str, Any]) -> Any:
        """Attending to the rows of an identity matrix gives the weights themselves."""
        value, p = given["value"], given.pop("dropout_p", 0.0)
        if p == 0:
            return func(**given)
        identity = torch.eye(value.shape[-2]).to(value).expand(*value.shape[:-1], -1)
        weights = func(**given | {"value": identity})
        if given.get("enable_gqa"):
            value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], dim=-3)
        return self._drop(weights, p) @ value

    def _multi_head(self, func: Any, given: dict[str, Any]) -> Any:
        """Ask for each head's weights, drop some, and apply the rest to the values again."""
        p, value, size = given["dropout_p"], given["value"], given["embed_dim_to_check"]
        if p == 0 or value.ndim != 3:
            return func(**given)
        asked = {"training": False, "need_weights": True, "average_attn_weights": False}
        weights = self._drop(func(**given | asked)[1], p)  # (n, heads, queries, keys)
        separate, bias = given.get("use_separate_proj_weight"), given["in_proj_bias"]
        matrix = given["v_proj_weight"] if separate else given["in_proj_weight"][-size:]
        values = functional.linear(value, matrix, None if bias is None else bias[-size:])
        if given["bias_v"] is not None:
            values = torch.cat([values, given["bias_v"].expand(1, values.shape[1], -1)])
        values = values.unflatten(2, (given["num_heads"], -1))
        with_values = weights[..., : len(values)]  # A further key of zeros adds nothing.
        mixed = torch.einsum("nhqk,knhd->qnhd", with_values, values).flatten(2)
        output = functional.linear(mixed, given["out_proj_weight"], given["out_proj_bias"])
        if not given.get("need_weights", True):
            return output, None
        return output, weights.mean(dim=1) if given.get("average_attn_weights", True) else weights
