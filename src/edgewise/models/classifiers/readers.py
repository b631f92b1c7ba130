"""From a classifier's texts, images or tensors to its inputs. Pillow is imported only when an image is opened."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.network import Inputs
from edgewise.models.loading.pretrained import require_package
from edgewise.models.tokenizer import Tokens
from edgewise.records import digest
from edgewise.tasks.files.labelled import array_named, content_key, is_in_memory, read_image_file

MASK = "[MASK]"
"""It stands for the model's own mask token, however that is spelt."""
BLANK, SHUFFLED = "blank ", "shuffled "
"""Before an input's name, these stand for zeros of its shape, and for it with its pixels in a random order."""
_THUMBNAIL = 64


@dataclass(frozen=True, eq=False)
class TextReader:
    tokenizer: Any
    context: int
    vocab: int
    scores: str
    """Which token the logits are read at: `first`, `last` or `mask`."""

    @property
    def pad(self) -> int:
        known = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id)
        if (pad := next((token for token in known if token is not None and token < self.vocab), None)) is None:
            raise EdgewiseError("These texts need padding, but the tokenizer has no pad token and no EOS.")
        return int(pad)

    def tokens(self, text: str) -> Tokens:
        tokens = self._encode(text)
        if not 0 < len(tokens) <= self.context:
            raise EdgewiseError(f"The text has {len(tokens):,} tokens, and the model takes 1 to {self.context:,}.")
        if max(tokens) >= self.vocab:
            raise EdgewiseError(f"The tokenizer gives token {max(tokens)}, but the model knows only {self.vocab}.")
        if self.scores == "mask" and (count := tokens.count(self.tokenizer.mask_token_id)) != 1:
            raise EdgewiseError(
                f"A masked language model needs {MASK} once in each text, and {text[:80]!r} has {count}."
            )
        return tokens

    def token_at_mask(self, text: str, word: str) -> int | None:
        """The word's token where it stands in place of the mask, if it has just one."""
        masked, filled = (
            self.tokens(text),
            self._encode(text.replace(self.tokenizer.mask_token, MASK).replace(MASK, word)),
        )
        token = filled[self._scored(masked)] if len(filled) == len(masked) else None
        return None if token == self.tokenizer.unk_token_id else token

    def line_up(self, clean: Tokens, corrupted: Tokens) -> bool:
        """Whether the two have one length, and are read at the same position."""
        return len(clean) == len(corrupted) and self._scored(clean) == self._scored(corrupted)

    def blanked(self, tokens: Tokens) -> Tokens:
        special = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        return tuple(token if token in special else self.pad for token in tokens)

    def __call__(self, rows: Sequence[tuple[Tokens, str | None]]) -> Inputs:
        width = max(len(tokens) for tokens, _ in rows)
        ids = torch.tensor([tokens + tuple(self.pad for _ in range(width - len(tokens))) for tokens, _ in rows])
        mask = torch.arange(width) < torch.tensor([len(tokens) for tokens, _ in rows])[:, None]
        scored = torch.tensor([self._scored(tokens) for tokens, _ in rows]) if self.scores == "mask" else None
        return Inputs(ids, {"attention_mask": mask.long()}, scored)

    def _encode(self, text: str) -> Tokens:
        text = text.replace(MASK, self.tokenizer.mask_token) if self.scores == "mask" else text
        return tuple(self.tokenizer.encode(text, verbose=False))

    def _scored(self, tokens: Tokens) -> int:
        if self.scores == "mask":
            return tokens.index(self.tokenizer.mask_token_id)
        return 0 if self.scores == "first" else len(tokens) - 1


@dataclass(frozen=True, eq=False)
class ImageReader:
    processor: Any
    """Hugging Face's image processor, any function from a Pillow image to a tensor, or None for pixels from 0 to 1."""
    grey: bool
    """Whether the network takes one channel."""

    def tokens(self, name: str) -> Tokens:
        """One number that stands for the input's content."""
        prefix, plain = _split(name)
        return (int(digest([prefix, content_key(plain)])[:13], 16),)

    def __call__(self, rows: Sequence[tuple[Tokens, str | None]]) -> Inputs:
        tensors = []
        for tokens, name in rows:
            assert name is not None
            if self.tokens(name) != tokens:
                raise EdgewiseError(f"{_split(name)[1]} has changed since it was scored. Score the task again.")
            tensors.append(self.tensor(name))
            if tensors[-1].shape != tensors[0].shape:
                raise EdgewiseError(
                    f"{name} has the shape {list(tensors[-1].shape)}, and {rows[0][1]} has {list(tensors[0].shape)}. "
                    "Make all inputs one size, or give a function that does so as `tokenizer=`."
                )
        return Inputs(torch.stack(tensors))

    def tensor(self, name: str) -> Tensor:
        prefix, plain = _split(name)
        x = torch.from_numpy(array_named(plain)) if _is_tensor(plain) else self.prepared(_picture(plain))
        if prefix == SHUFFLED:
            pixels = x.flatten(1) if x.ndim > 2 else x.reshape(1, -1)
            order = np.random.default_rng(self.tokens(name)).permutation(pixels.shape[1])
            return pixels[:, order].view(x.shape)
        return torch.zeros_like(x) if prefix else x

    def prepared(self, picture: Any) -> Tensor:
        picture = picture.convert("L" if self.grey else "RGB")
        if self.processor is None:
            return torch.from_numpy(np.atleast_3d(np.asarray(picture) / np.float32(255))).permute(2, 0, 1)
        if hasattr(self.processor, "model_input_names"):
            return self.processor(
                np.atleast_3d(np.array(picture)), return_tensors="pt", input_data_format="channels_last"
            )["pixel_values"][0]
        return torch.as_tensor(self.processor(picture))


def _split(name: str) -> tuple[str, str]:
    prefix = next((prefix for prefix in (BLANK, SHUFFLED) if name.startswith(prefix)), "")
    return prefix, name.removeprefix(prefix)


def _is_tensor(name: str) -> bool:
    return is_in_memory(name) and name.startswith("tensor")


def pillow() -> Any:
    require_package("PIL", "The inputs are images", "pillow")
    from PIL import Image

    return Image


def _picture(name: str) -> Any:
    """Turned as its camera says."""
    image = pillow()
    from PIL.ImageOps import exif_transpose

    if is_in_memory(name):
        return image.fromarray(array_named(name))
    content = read_image_file(name)
    try:
        picture: Any = exif_transpose(image.open(io.BytesIO(content)))
    except (OSError, ValueError, SyntaxError, image.DecompressionBombError) as error:
        cause = "it is not in a format that Pillow knows" if "cannot identify" in str(error) else error
        raise EdgewiseError(f"Cannot read the image {name}: {cause}.") from None
    if picture.mode.startswith(("I", "F")):
        raise EdgewiseError(f"{name} has more than 8 bits in a pixel. Save it with 8, or give the inputs as tensors.")
    return picture.convert("RGBA") if "transparency" in picture.info else picture


def thumbnail(name: str) -> str | None:
    """A small picture as a data URL. None for a tensor that is not shaped like an image, or without Pillow."""
    if not find_spec("PIL"):
        return None
    if _is_tensor(name):
        x = array_named(name)
        x = x[None] if x.ndim == 2 else x
        if x.ndim != 3 or len(x) not in (1, 3) or min(x.shape[1:]) < 4:
            return None
        scaled = 255 * (x - x.min()) / (np.ptp(x) or 1)
        picture = pillow().fromarray(scaled.round().astype(np.uint8).transpose(1, 2, 0).repeat(3 // len(x), 2))
    else:
        picture = _picture(name).convert("RGB")
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind, content = "png" if max(picture.size) <= _THUMBNAIL // 2 else "jpeg", io.BytesIO()
    picture.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
