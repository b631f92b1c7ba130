"""Linear layers with quantised weights: y = x · dequantise(W)ᵀ + b, in the dtype of x.

The weights stay quantised in memory, and each product expands its own matrix. A library's kernel is not used, because
it may have no backward pass, or round x as well. LLM.int8 rounds x in a way that depends on the whole batch, so that
SmolLM2-135M's logits move by 8% when another example is added. That is far more than the effect of most edges.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgewise.errors import EdgewiseError
from edgewise.models.devices import first_line, is_out_of_memory
from edgewise.models.tensors import widen

KERNEL_TOLERANCE = 4e-2
"""How far a layer may be from its library's own output. Rounding its input to 8 bits gives about 1e-2."""

Dequantiser = Callable[[], Tensor]


def dequantiser(module: Any) -> Dequantiser | None:
    """What gives the [d_out, d_in] matrix of a layer of bitsandbytes, torchao or quanto. None for any other module."""
    weight: Any = module._parameters.get("weight")
    if weight is None or not issubclass(type(module), nn.Linear):
        return None
    library = type(weight).__module__.partition(".")[0]
    if library == "bitsandbytes" and getattr(weight, "quant_state", None) is not None:
        return partial(_from_4_bits, weight.data, weight.quant_state)
    if library == "bitsandbytes" and weight.dtype == torch.int8:
        scales = module.state.SCB if weight.SCB is None else weight.SCB  # the first forward pass moves them
        return partial(_from_8_bits, weight.data, scales)
    return weight.dequantize if library in ("torchao", "optimum") else None


def _from_8_bits(codes: Tensor, scales: Tensor) -> Tensor:
    return codes * (scales[:, None] / 127)


def _from_4_bits(codes: Tensor, state: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    with torch._C.DisableTorchFunction():  # `full_precision` would widen the tensors that its kernels take
        codes, state = _in_usual_order(codes, state)
        return dequantize_4bit(codes.view(-1, 1), state)


def _in_usual_order(codes: Tensor, state: Any) -> tuple[Tensor, Any]:
    """On some CPUs, bitsandbytes' forward pass rearranges 4-bit weights and their scales."""
    if not getattr(state, "packing_format_for_cpu", False):
        return codes, state
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    codes, state = _convert_weight_packed_for_cpu_inverse(codes, copy.copy(state))
    state.absmax = state.absmax if state.nested else state.absmax.T.flatten().float()
    return codes, state


class _Product(torch.autograd.Function):
    """The backward pass expands the matrix again. Keeping it would take the memory that quantising saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Dequantiser) -> Tensor:
        ctx.matrix = matrix
        return functional.linear(x, matrix().to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix().to(gradient.dtype), None


def dequantising_forward(matrix: Dequantiser, bias: Tensor | None, x: Tensor) -> Tensor:
    y = _Product.apply(x, matrix)
    return y if bias is None else y + bias.to(y.dtype)


def is_quantised(module: Any) -> bool:
    """Whether it is a linear layer whose matrix is stored in 8 bits or fewer, by any library."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_narrow = any(x.ndim > 1 and (x.element_size() == 1 or not x.is_floating_point()) for x in tensors)
    return bool(dequantiser(module)) or (is_narrow and hasattr(module, "in_features") and not module._modules)


def require_dequantised(config: Any) -> None:
    """Refuses a model in memory whose experts or layers run in MXFP4 or FP8. Those kernels give no true gradient."""
    settings: Any = getattr(config, "quantization_config", None)
    if getattr(settings, "quant_method", None) in ("mxfp4", "fp8", "mxfp8") and not settings.dequantize:
        raise EdgewiseError(
            "The model runs on quantised kernels, which give no true gradient. Give its name or folder instead, or "
            f"load it with `quantization_config={type(settings).__name__}(dequantize=True)`."
        )


def stored_bytes(x: Any) -> int:
    """A tensor of torchao or quanto reports the size of the matrix that it stands for."""
    if hasattr(x, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(x, name)) for name in x.__tensor_flatten__()[0])
    return x.nbytes


def check_quantised_layers(model: Any, dtype: torch.dtype) -> float | None:
    """The largest error of any quantised layer on a random input, or None if the model has none."""
    errors = []
    for path, module in model.named_modules():
        if not is_quantised(module):
            continue
        try:
            errors.append(_error_of(module, dtype))
        except Exception as error:  # a library's kernel may fail in any way
            if is_out_of_memory(error):
                raise
            raise _refusal(path, module, f"fails here ({type(error).__name__}: {first_line(error)})") from error
        if not errors[-1] <= KERNEL_TOLERANCE:
            fault = f"is {errors[-1]:.1%} off the product with its weights that gradients describe"
            raise _refusal(path, module, fault)
    return max(errors, default=None)


def _error_of(module: Any, dtype: torch.dtype) -> float:
    """The library's own output, against the product with the matrix that the backward pass will use."""
    device = next(iter([*module.parameters(), *module.buffers()])).device
    x = torch.randn(8, module.in_features, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    own = _private_copy(module)
    with torch.enable_grad():  # under which bitsandbytes does not rearrange the weight
        x = torch.cat([x, 0 * x[:1]]).requires_grad_()
        y = type(own).forward(own, x)
        if known := dequantiser(module):
            matrix = known()
        else:
            zeros = x.new_zeros(y.shape[-1], x.shape[-1], requires_grad=True)
            (matrix,) = torch.autograd.grad(type(own).forward(own, zeros).trace(), zeros)
    theirs, ours = widen(y[:-1] - y[-1]).detach(), widen(x[:-1]).detach() @ widen(matrix).to(widen(x)).T
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def _private_copy(module: Any) -> Any:
    """bitsandbytes' forward pass changes the layer's state, and the attributes of its weight and bias."""
    own = copy.copy(module)
    own.training, own._parameters = False, dict(module._parameters)
    if type(module).__module__.startswith("bitsandbytes"):
        for name, weight in module.named_parameters(recurse=False):
            own._parameters[name] = Tensor._make_subclass(type(weight), weight.data, False)
            vars(own._parameters[name]).update(vars(weight))
        if hasattr(own.weight, "quant_state"):
            own.weight.data, own.weight.quant_state = _in_usual_order(own.weight.data, own.weight.quant_state)
        if hasattr(module, "state"):
            own.state = copy.copy(module.state)
    return own


def _refusal(path: str, module: Any, fault: str) -> EdgewiseError:
    return EdgewiseError(
        f"The quantised layer {path}, a {type(module).__name__}, {fault}. Dequantise the model, or quantise only its "
        "weights, with bitsandbytes, torchao or quanto."
    )
