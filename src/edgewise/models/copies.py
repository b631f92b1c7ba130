"""Copies of a model that share its weights. edgewise runs only these, so the user's own model is never changed.

A copy may use another kernel for the same function. Hugging Face writes RMSNorm as up to ten kernels in float32, half
of all that a layer launches on a GPU, and a copy runs it as one.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from edgewise.errors import EdgewiseError
from edgewise.models.devices import inputs_following, is_out_of_memory
from edgewise.models.quantised import dequantiser, dequantising_forward
from edgewise.models.tensors import widen

_FUSING_DEVICES = ("cuda",)  # elsewhere, PyTorch itself writes RMSNorm out
_ROUNDINGS = 2.5  # a fused norm and the model's own each round twice, by up to half a unit in the last place


def working_copy(
    model: Any, attention: str, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Any:
    """A copy with no dropout and no gradients for its weights, which uses that implementation of `attention`.

    A weight is copied only if it has to move to another `device` or `dtype`.
    """
    configs: dict[int, Any] = {}
    weights: dict[int, Tensor] = {}

    def converted(weight: Tensor | None, is_buffer: bool) -> Tensor | None:
        if type(weight) not in (nn.Parameter, Tensor) or weight is None:  # a quantised weight stays as it is
            return weight
        if id(weight) not in weights:
            # Rotary frequencies are buffers that stay in float32, whatever the model's dtype.
            is_code = not weight.is_floating_point() or weight.element_size() == 1
            keeps_dtype = is_code or (is_buffer and weight.dtype == torch.float32)
            # A tensor that was made under inference mode cannot be saved for a backward pass, but its copy can.
            moved = weight.detach().to(device, None if keeps_dtype else dtype, copy=weight.is_inference())
            weights[id(weight)] = moved if is_buffer else nn.Parameter(moved, requires_grad=False)
        return weights[id(weight)]

    copied = with_forwards(model, {})
    for module in copied.modules():
        module.training, module._backward_hooks, module._backward_pre_hooks = False, {}, {}
        module._parameters = {name: converted(x, False) for name, x in module._parameters.items()}
        module._buffers = {name: converted(x, True) for name, x in module._buffers.items()}
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, configs)
            module.config._attn_implementation, module.config.use_cache = attention, False
            if next(copied.parameters()).device.type != "cuda":  # grouped products have no gradient elsewhere
                module.config._experts_implementation = "eager"
        _replace_kernel(module)
    return copied


def _replace_kernel(module: Any) -> None:
    if type(module) is NewGELUActivation and "forward" not in vars(module):
        module.forward = GELUTanh().forward  # the same function, in one operation rather than eight
    if matrix := dequantiser(module):
        module.forward = partial(dequantising_forward, matrix, module.bias)
        if hasattr(module, "state"):  # DoRA writes to that of bitsandbytes
            module.state = copy.copy(module.state)


def with_forwards(module: Any, forwards: Mapping[str, Callable[..., Any]], path: str = "") -> Any:
    """A copy of the tree of modules, in which those at the given paths have another `forward` and no hooks."""
    copied = copy.copy(module)
    state = vars(copied)
    for name, value in state.items():
        if isinstance(value, dict):  # a module has a dozen tables of hooks, which `copy.copy` is slow to rebuild
            state[name] = value.copy() if type(value) is OrderedDict else copy.copy(value)
    if state.pop("_hf_hook", None):  # accelerate's `forward` would call the original module
        del state["forward"], state["_old_forward"]
    bound = {name: x for name, x in state.items() if isinstance(x, MethodType) and x.__self__ is module}
    state.update({name: MethodType(x.__func__, copied) for name, x in bound.items()})
    if path in forwards:
        state.update(forward=forwards[path], _forward_hooks={}, _forward_pre_hooks={})
    for name, child in module._modules.items():
        if child is not None:
            copied._modules[name] = with_forwards(child, forwards, f"{path}.{name}".lstrip("."))
    return copied


def unwrapped(model: Any) -> Any:
    """Without the wrappers of peft, `torch.compile`, data parallelism and mixed precision, at any depth.

    They pass their input on, so the model is then as it would be if it were saved and loaded again.
    """
    inner = _inside(model)
    if inner is not model:
        return unwrapped(inner)
    if not any(_is_compiled(each) or _own_forward(each) is not vars(each).get("forward") for each in model.modules()):
        return model
    return _without_inner_wrappers(model)


def _inside(model: Any) -> Any:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = model.module
    elif _is_compiled(model):
        inner = model._orig_mod
    elif type(model).__module__.startswith("peft."):
        inner = model._modules.get("base_model", model._modules.get("model"))
    else:
        return model
    if model._forward_hooks or model._forward_pre_hooks:
        raise EdgewiseError(
            f"The {type(model).__name__} around the model has a hook, which scoring would leave out. "
            "Put the hook on the model inside it."
        )
    return inner


def _is_compiled(module: Any) -> bool:
    return "_orig_mod" in module._modules


def _own_forward(module: Any) -> Any:
    """The `forward` that was set on the module, if any, without accelerate's autocast and `torch.compile`."""
    forward: Any = vars(module).get("forward")
    while True:
        # A decorator copies the attributes of what it wraps, so the outermost is known by its `__wrapped__`.
        wrapped = getattr(forward, "__wrapped__", None)
        if isinstance(wrapped, ConvertOutputsToFp32):
            inner = wrapped.model_forward.__wrapped__
        elif wrapped is not None and getattr(forward, "_torchdynamo_orig_callable", None) is wrapped:
            inner = wrapped
        else:
            return forward
        forward = MethodType(inner, forward.__self__) if isinstance(forward, MethodType) else inner


def _without_inner_wrappers(module: Any) -> Any:
    if _is_compiled(module):
        return _without_inner_wrappers(_inside(module))
    copied, forward = copy.copy(module), _own_forward(module)
    state = vars(copied)
    state["_modules"] = {
        name: None if child is None else _without_inner_wrappers(child) for name, child in module._modules.items()
    }
    state.pop("_original_forward", None)
    if forward is None or forward == MethodType(type(module).forward, module):
        state.pop("forward", None)
    else:
        state["forward"] = forward
    bound = {name: x for name, x in state.items() if isinstance(x, MethodType) and x.__self__ is module}
    state.update({name: MethodType(x.__func__, copied) for name, x in bound.items()})
    return copied


@torch.no_grad()
def text_only(model: Any) -> Any:
    """A multimodal model without the parts that text never reaches: towers, projectors and cross-attention layers.

    An empty module stands for each, which fails if it is called. A model that needs one even so is kept whole.
    """
    if model.config.model_type not in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return model
    try:
        logits, reached = _run_on_text(model)
        copied = with_forwards(model, {})
        for path in list(_idle_parts(model, reached)):
            parent, _, name = path.rpartition(".")
            copied.get_submodule(parent)._modules[name] = nn.Module()
        return copied if torch.allclose(_run_on_text(copied)[0], logits, rtol=0.05, atol=0.05) else model
    except Exception as error:  # tracing says what is wrong with a model that does not run
        if is_out_of_memory(error):
            raise
        return model


def _run_on_text(model: Any) -> tuple[Tensor, set[str]]:
    """The logits of a few tokens, and the paths of the modules that ran."""
    copied, reached = working_copy(model, "eager"), set[str]()
    for path, module in copied.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: reached.add(path))
    embedding = copied.get_input_embeddings().weight
    tokens = torch.arange(3, device=embedding.device)[None] + len(embedding) // 4
    with inputs_following(copied):
        return copied(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits, reached


def _idle_parts(module: Any, reached: set[str], prefix: str = "") -> Iterator[str]:
    """A block that ran is kept whole, since other tokens go to other experts."""
    for name, child in module.named_children():
        path = prefix + name
        if not any(f"{each}.".startswith(f"{path}.") for each in reached):
            yield from [path] if any(True for _ in child.parameters()) else []
        elif not name.isdigit():
            yield from _idle_parts(child, reached, f"{path}.")


class _Float64(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = Tensor.double if function is Tensor.float else function
        args = [torch.float64 if x is torch.float32 else x for x in args]
        if kwargs:
            return function(*args, **{name: torch.float64 if x is torch.float32 else x for name, x in kwargs.items()})
        return function(*args)


def full_precision(dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Hugging Face's norms and softmax cast to float32, which for a model in float64 would be a loss."""
    return _Float64() if dtype == torch.float64 else nullcontext()


@torch.no_grad()
def fuse_norms(model: Any) -> None:
    """Replace the `forward` of each module of a working copy that is found, on trial, to be a plain RMSNorm."""
    for module in model.modules():
        if _may_be_rms_norm(module) and module.weight.device.type in _FUSING_DEVICES:
            eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
            gains = module.weight.detach(), 1 + module.weight.detach()  # Gemma stores its gain less one
            own_forward = copy.copy(module).forward  # of a copy, so that no cycle keeps the weights
            candidates = [partial(_rms_norm, own_forward, gain, eps) for gain in gains]
            errors = [_largest_error(module, each) for each in candidates]
            if min(errors) <= _ROUNDINGS * torch.finfo(module.weight.dtype).eps + 1e-6:
                module.forward = candidates[errors.index(min(errors))]


def _may_be_rms_norm(module: Any) -> bool:
    if "RMSNorm" not in type(module).__name__ or module._forward_hooks or module._forward_pre_hooks:
        return False
    weight, takes_one_input = getattr(module, "weight", None), len(inspect.signature(module.forward).parameters) == 1
    return takes_one_input and "forward" not in vars(module) and isinstance(weight, Tensor) and weight.ndim == 1


def _rms_norm(own_forward: Callable[[Tensor], Tensor], gain: Tensor, eps: float | None, x: Tensor) -> Tensor:
    """Some models keep their stream in float32, and each has its own rule for the result's dtype then."""
    return functional.rms_norm(x, gain.shape, gain, eps) if x.dtype == gain.dtype else own_forward(x)


def _largest_error(module: Any, fused: Callable[[Tensor], Tensor]) -> float:
    """Relative, and of any one channel, since a few large gains would hide all the rest in a vector's length.

    The inputs are not centred, and some are small enough for ε to matter.
    """
    noise = torch.randn(1, 4, len(module.weight), generator=torch.Generator().manual_seed(0))
    x = ((noise + 0.5) * torch.tensor([1e-3, 1e-2, 1, 30])[:, None]).to(module.weight)
    with full_precision(x.dtype):
        own, ours = module(x), fused(x)
    errors = (widen(ours) - widen(own)).abs() / widen(own).abs().clamp(min=torch.finfo(own.dtype).tiny)
    return float(errors.nan_to_num(torch.inf).max()) if own.dtype == ours.dtype else torch.inf
