"""Saving a tiny model as its publisher does, in its number format. Nothing here is from edgewise."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

FORMATS = {"gpt_oss": "mxfp4", "ministral3": "fp8", "qwen3": "fp8-blocks", "qwen3_moe": "fp8-blocks"}
"""The types that are published quantised, some of them beside a checkpoint in bfloat16."""
_BLOCK = 8  # Qwen's blocks are 128 × 128
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_TEXT_MATRIX = re.compile(r"(?!.*(vision|projector)).*layers\..*_proj\.weight")


def publish(model, folder, number_format=None):
    """Writes the folder, with a tokenizer, and gives the model in float32 whose weights that folder stands for."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if number_format is None:
        return model
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    quantise, config["quantization_config"] = _QUANTISERS[number_format]
    stored, rounded = {}, {}
    for name, weight in load_file(file).items():
        tensors, rounded[name] = quantise(name, weight.clone())
        stored |= {key: x.contiguous() for key, x in tensors.items()}
    save_file({name: x.contiguous() for name, x in rounded.items()}, file, {"format": "pt"})
    twin = type(model).from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    twin.load_state_dict({name: x.clone() for name, x in twin.state_dict().items()}, assign=True)  # not the file's
    file.unlink()
    save_file(stored, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return twin


def _mxfp4(name, weight):
    """Each 32 inputs of an expert share a power of two, and each byte holds two weights."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**exponents)[..., None] - _FP4).abs().argmin(-1)
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents[..., 0] + 127}
    return {key: x.byte() for key, x in stored.items()}, (_FP4[codes] * 2**exponents).flatten(-2).mT


def _fp8(name, weight):
    """As Ministral 3: one scale for each matrix of the text model, and one for its input."""
    if not _TEXT_MATRIX.fullmatch(name):
        return {name: weight}, weight
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale_inv": scale, name.replace(".weight", ".activation_scale"): torch.tensor(0.1)}
    return stored, codes.float() * scale


def _fp8_blocks(name, weight):
    """As Qwen and DeepSeek: one scale for each square block."""
    if not _TEXT_MATRIX.fullmatch(name):
        return {name: weight}, weight
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


_QUANTISERS = {
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
    "fp8": (_fp8, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
    "fp8-blocks": (_fp8_blocks, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [_BLOCK, _BLOCK]}),
}
