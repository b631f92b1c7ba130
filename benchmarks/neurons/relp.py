"""RelP, which changes only the backward pass. edgewise does not use it, for the reasons in docs/neurons.md.

A norm's scale is held constant, an activation f(x) is x times the constant f(x)/x, and a gated product passes half of
the gradient to each factor.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from edgewise.models.decoder.gradients import Gradients
from edgewise.models.decoder.sublayers import measure_norm
from edgewise.models.decoder.transformer import Transformer


@contextmanager
def relp(model: Transformer) -> Iterator[None]:
    """Within this, every gradient through GPT-2 or a Llama is RelP's."""
    programs = [model.unembedding.program, *(each.program for each in model.sublayers)]
    outer = [module for program in programs for module in program.modules.values()]
    add = Gradients.add

    def without_radial_terms(self: Gradients, *args, **kwargs) -> None:
        """They are what the heads' gradients owe to the norm's scale."""
        add(self, *args, **kwargs)
        self.radial.clear()

    with ExitStack() as hooks:
        hooks.enter_context(mock.patch.object(Gradients, "add", without_radial_terms))
        for module in outer:
            if "Norm" in type(module).__name__:
                norm = measure_norm(module, model.zeros(model.d_model))
                hooks.enter_context(module.register_forward_hook(partial(_constant_scale, norm)))
            elif "MLP" in type(module).__name__:
                is_gated = hasattr(module, "gate_proj")
                hooks.enter_context((module.act_fn if is_gated else module.act).register_forward_hook(_constant_slope))
                if is_gated:
                    hooks.enter_context(module.down_proj.register_forward_pre_hook(_half_gradient))
        yield


def _with_gradient_of(linear: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return value.detach() + (linear - linear.detach())


def _constant_scale(norm, _, args, output):
    return _with_gradient_of(norm.centre(args[0]) * norm.scale(args[0]).detach() * norm.gain, output)


def _constant_slope(_, args, output):
    return _with_gradient_of(args[0] * (output / args[0]).detach().nan_to_num(0.5, 0.5, 0.5), output)


def _half_gradient(_, args):
    return _with_gradient_of(args[0] / 2, args[0])
