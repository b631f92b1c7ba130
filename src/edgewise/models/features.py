"""A sparse autoencoder, or any object with `encode` and `decode`, as a dense basis for the vectors at one place.

    x = decode(features) + error

`encode` is given [token, width]. What it gives says how `decode` is called:

    features                        decode(features), as in SAELens
    values, indices, ...            decode(values, indices), as in sparsify
    features, anything else ...     decode(features, anything else ...)

An autoencoder that normalises its input keeps the scale between `encode` and `decode`, and may then drop it. So every
`decode` here directly follows an `encode` of the vectors whose features it is given.
"""

import re
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.errors import EdgewiseError

Vectors = Float[Tensor, "token width"]
Features = Float[Tensor, "token feature"]

_HOOK_POINTS = {
    "hook_resid_pre": "resid{layer}",
    "hook_resid_mid": "resid{layer}.mid",
    "hook_resid_post": "resid{following}",
    "hook_attn_out": "a{layer}",
    "hook_mlp_out": "m{layer}",
}


@dataclass(frozen=True, eq=False)
class Dictionary:
    coder: Any
    size: int
    """How many features it has."""
    centred: bool
    """Whether it is given each vector less its mean, as TransformerLens gives it by default."""

    def encode(self, x: Vectors) -> Features:
        values, *rest = self._encoded(x)
        if _are_indices(rest):
            values = values.new_zeros(len(x), self.size).scatter_add_(1, rest[0].long(), values)
        return values.to_dense().to(x)

    def decode(self, features: Features, x: Vectors, among: Tensor | None = None) -> Vectors:
        """What `features` give in place of those of `x`. A gradient reaches at least those that `among` marks."""
        values, *rest = self._encoded(x)
        features = features.to(values.device, values.dtype)
        if _are_indices(rest):
            is_used = (features != 0) if among is None else (features != 0) | among.to(values.device)
            rest = [is_used.byte().topk(max(int(is_used.sum(1).max()), 1), sorted=False).indices]
            features = features.gather(1, rest[0])
        decoded = self.coder.decode(features, *rest).to(x)
        return decoded + x.mean(-1, keepdim=True) if self.centred else decoded

    @torch.no_grad()
    def _encoded(self, x: Vectors) -> tuple[Any, ...]:
        x = x - x.mean(-1, keepdim=True) if self.centred else x.clone()  # the coder may work in place
        weight = next(self.coder.parameters(), None) if isinstance(self.coder, nn.Module) else None
        encoded = self.coder.encode(x if weight is None else x.to(weight))
        return tuple(encoded) if isinstance(encoded, tuple | list) else (encoded,)


def _are_indices(rest: list[Any]) -> bool:
    return bool(rest) and isinstance(rest[0], Tensor) and rest[0].dtype in (torch.int32, torch.int64)


@torch.no_grad()
def dictionary_at(place: str, coder: Any, trial: Vectors, centred: bool | None) -> Dictionary:
    """`coder`, once it has encoded and decoded the `trial`. By default it is `centred` if SAELens says so."""
    if not all(callable(getattr(coder, name, None)) for name in ("encode", "decode")):
        raise EdgewiseError(f"The {type(coder).__name__} at {place} lacks `encode` or `decode`. It needs both.")
    _require_own_place(place, coder)
    if centred is None:
        centred = bool((_setting(coder, "metadata.model_from_pretrained_kwargs") or {}).get("center_writing_weights"))
    dictionary, what = Dictionary(coder, 0, centred), f"The {type(coder).__name__} at {place}"
    try:
        values, *rest = dictionary._encoded(trial)
        size = (rest[1].shape[-1] if rest[1:] else coder.num_latents) if _are_indices(rest) else values.shape[-1]
        dictionary = replace(dictionary, size=int(size))
        shape = dictionary.decode(dictionary.encode(trial), trial).shape
    except Exception as error:
        raise EdgewiseError(
            f"{what} cannot encode and decode a tensor [token, {trial.shape[-1]}]. Is it for another model or "
            f"another place? It raised {type(error).__name__}: {error}"
        ) from error
    if shape != trial.shape:
        raise EdgewiseError(f"{what} was given a tensor {list(trial.shape)}, and decodes it to {list(shape)}.")
    return dictionary


def _require_own_place(place: str, coder: Any) -> None:
    """Every place has the same width, so an autoencoder at the wrong one would run, and its features mean nothing."""
    if _setting(coder, "transcode") or _setting(coder, "d_out"):
        raise EdgewiseError(
            f"The {type(coder).__name__} at {place} is a transcoder, which rebuilds another vector than it reads. "
            "Give an autoencoder."
        )
    if found := re.fullmatch(r"blocks\.(\d+)\.(.+)", str(_setting(coder, "metadata.hook_name"))):
        own = _HOOK_POINTS.get(found[2], "").format(layer=int(found[1]), following=int(found[1]) + 1)
        if own != place:
            mend = f"Put it at {own!r}." if own else f"edgewise has places for {', '.join(_HOOK_POINTS)}."
            raise EdgewiseError(f"The autoencoder at {place} was trained at {found[0]}, by its `hook_name`. {mend}")


def _setting(coder: Any, path: str) -> Any:
    """From the `cfg` of SAELens or sparsify, or None."""
    return reduce(lambda owner, name: getattr(owner, name, None), ["cfg", *path.split(".")], coder)
