"""The post's interventions on a trained Dyck model: patching, ablating the depth direction, and zeroing the positions.

Ablating a unit direction u from the stream x that layer 1 reads subtracts ((x − mean) · u) u. Each control uses a
random unit direction r ⊥ u, in one of two ways, since the post's "of equal norm" may mean either:
- `random` subtracts ((x − mean) · r) r, which is a far smaller change where u is the direction of most variance;
- `same_size` subtracts ((x − mean) · u) r, which is a change of the same size.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.engine.pairs import Pair, noisy_to_clean
from edgewise.formation.diagnostics import Direction, depth_probe, first_component
from edgewise.formation.held_out import HeldOut, Stream, StreamHook
from edgewise.formation.languages import Dyck, DyckSample
from edgewise.methods.activations import patch_activations
from edgewise.methods.experiment import Experiment
from edgewise.methods.patching_result import PatchingResult
from edgewise.models.loading.attention_only import AttentionOnly, symbol_tokenizer
from edgewise.models.loading.language_model import load_model
from edgewise.store.formation import DirectionAblation, FollowUps, Outcome
from edgewise.tasks.builtin.sequences import swapped_brackets

CONTROLS = 19  # so that an effect beyond them all has p = 0.05
_PATCHED_PAIRS = 32


def patch_swapped_brackets(source: AttentionOnly, language: Dyck) -> PatchingResult:
    """Gives what `edgewise patch dyck` would for this model."""
    model = load_model(source, symbol_tokenizer(language.symbols))
    task = swapped_brackets(language.k, language.m, language.context)
    examples = (next(task.candidates(task.subtasks[0], i, seed=0, blocks=1)) for i in range(_PATCHED_PAIRS))
    pairs = [noisy_to_clean(i, example, model.tokenizer, task.metric, "error") for i, example in enumerate(examples)]
    experiment = Experiment(model.transformer, [p for p in pairs if isinstance(p, Pair)], task.metric, 2048)
    return patch_activations(experiment, model.tokenizer)


@torch.no_grad()
def follow_ups(model: AttentionOnly, held_out: HeldOut) -> FollowUps:
    assert isinstance(held_out.sample, DyckSample)
    stream, depth = held_out.run_with_cache(model).streams[:, 1], torch.as_tensor(held_out.sample.depth)
    directions = {"component": first_component(stream), "probe": depth_probe(stream, depth)[1]}
    mean, generator = stream.mean((0, 1)), torch.Generator().manual_seed(0)
    sequences = held_out.smaller(held_out.language)

    def ablate(measured: Tensor, removed: Tensor) -> Outcome:
        measured, removed = measured.to(stream), removed.to(stream)
        return _outcome(model, sequences, lambda layer, x: subtract(x, mean, measured, removed) if layer == 1 else x)

    ablations = {}
    for name, u in directions.items():
        controls = orthogonal_to(u, generator)
        ablations[name] = DirectionAblation(
            ablated=ablate(u, u), random=[ablate(r, r) for r in controls], same_size=[ablate(u, r) for r in controls]
        )
    return FollowUps(
        intact=_outcome(model, sequences, lambda layer, x: x),
        depth_directions=ablations,
        no_positions=_outcome(model, sequences, lambda layer, x: x - model.positions.weight if layer == 0 else x),
    )


def subtract(stream: Stream, mean: Direction, measured: Direction, removed: Direction) -> Stream:
    return stream - ((stream - mean) @ measured)[..., None] * removed


def orthogonal_to(direction: Direction, generator: torch.Generator) -> Float[Tensor, "control d_model"]:
    controls = torch.randn(CONTROLS, len(direction), generator=generator, dtype=direction.dtype)
    controls -= (controls @ direction)[:, None] * direction
    return controls / controls.norm(dim=1, keepdim=True)


def _outcome(model: AttentionOnly, held_out: HeldOut, hook: StreamHook) -> Outcome:
    assert isinstance(held_out.sample, DyckSample)
    cache = held_out.run_with_cache(model, hook)
    matching = {name: score[-1].tolist() for name, score in cache.attention_scores.items() if "match" in name}
    is_far = torch.as_tensor(held_out.sample.distance > 1)  # a bracket that has just opened needs no matching
    accuracy = held_out.closes_correctly(cache.logits)[is_far].double().mean()
    return Outcome(gap=held_out.gap(cache.logits), accuracy=float(accuracy), **matching)
