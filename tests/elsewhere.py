"""A second device for machines that have only a CPU.

Within `simulated()`, a tensor on `ELSEWHERE` keeps real values, and as on a GPU, no operation may mix it with a
tensor on the CPU but a copy, an index or a single number.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from edgewise.models.programs import map_leaves, tensors_in

CPU, ELSEWHERE = torch.device("cpu"), torch.device("meta")
aten = torch.ops.aten


class _Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False  # or a model's weights would count as offloaded

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        far = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=ELSEWHERE, **layout)
        far.held = values
        return far

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError("The simulated device was used outside `simulated()`.")

    def tolist(self):
        return self.held.tolist()


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        far = [isinstance(x, _Far) for x in tensors]
        if not any(far) and kwargs.get("device") != ELSEWHERE:
            return operation(*args, **kwargs)
        near = [x for x in tensors if not isinstance(x, _Far) and x.ndim]
        if operation in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default) and far[0]:
            near = [x for x in near if x.is_floating_point()]
        if any(far) and near and operation != aten.copy_.default:
            raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")

        lands_far = kwargs.get("device") in (None, ELSEWHERE)
        plain_args, plain_kwargs = map_leaves(_Far, lambda x: x.held, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if torch.Tag.inplace_view in operation.tags:  # such as `squeeze_`, which must reshape the wrapper too
            with no_dispatch():
                operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return kwargs.get("out", args[0])
        return map_leaves(torch.Tensor, _Far, result) if lands_far else result


class _Literals(TorchFunctionMode):
    """PyTorch drops the values of a list that is bound for `meta`, before any operation sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == ELSEWHERE:
            return function(*args, **kwargs | {"device": CPU}).to(ELSEWHERE)
        if function is torch.Tensor.new_tensor and isinstance(args[0], _Far):
            return torch.tensor(args[1], dtype=args[0].dtype).to(ELSEWHERE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], _Far):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            listed = [hasattr(index, "__len__") and not isinstance(index, torch.Tensor) for index in indices]
            indices = tuple(_as_index(i) if is_list else i for i, is_list in zip(indices, listed, strict=True))
            args = (args[0], indices, *args[2:])
        return function(*args, **kwargs)


def _as_index(values):
    return torch.tensor(values, dtype=None if len(values) else torch.long)


@contextmanager
def simulated():
    with _Operations(), _Literals():
        yield
