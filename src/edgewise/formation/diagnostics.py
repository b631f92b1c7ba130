"""What held-out sequences show of a model: its predictions, its heads, its residual stream, and interventions on it.

Each head's scores are these. A match is also measured one position before the closing bracket, as `…_predicting`.

    bracket_match    its mean attention, from a closing bracket, on the matching open one
    type_match       the same on all earlier open brackets of that type
    previous_token   its mean attention on the token before
    induction        on repeated random symbols, its attention on the token after the last occurrence
    copying          how much more it raises a token's own logit than its partner's, leaving out the norms
    ablation_cost    the rise in loss when it gives its mean output for that position

The follow-ups use an eighth of the held-out tokens. Where positions are zeroed, trust the accuracy more than these
scores, since a head that has fallen back to even attention can score higher than it did.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from edgewise.engine.pairs import Pair, noisy_to_clean
from edgewise.formation.languages import FIRST_SYMBOL, Dyck, DyckSample, Induction, InductionSample, Language
from edgewise.methods.activations import patch_activations
from edgewise.methods.experiment import Experiment
from edgewise.models.loading.attention_only import SPECIAL, AttentionOnly, symbol_tokenizer
from edgewise.models.loading.language_model import load_model
from edgewise.stats.estimates import PatchingResult
from edgewise.store.formation import Attention, Diagnostics, DirectionAblation, FollowUps, LayerFigures, Outcome
from edgewise.tasks.builtin.completions import swapped_brackets

TOKENS = 2**15
_CPU_BATCH_TOKENS = 2048
_SHOWN_POSITIONS = 24  # of the one sequence whose attention patterns are kept
_RIDGE = 1e-6
CONTROLS = 19  # so that an effect beyond them all has p = 0.05
_PATCHED_PAIRS = 32

Logits = Float[Tensor, "row position vocab"]
Stream = Float[Tensor, "row position d_model"]
HeadScores = Float[Tensor, "layer head"]
Depth = Int[Tensor, "row position"]
Direction = Float[Tensor, " d_model"]

StreamHook = Callable[[int, Tensor], Tensor]
"""Is given a layer's number and the residual stream that it would read, and returns the stream to read instead."""


@dataclass(frozen=True, eq=False)
class Activations:
    logits: Logits
    streams: Float[Tensor, "row stage position d_model"]  # as each layer reads it, and then after the last
    heads: Float[Tensor, "row layer position head d_head"]
    attention_scores: dict[str, HeadScores]


class HeldOut:
    """The same sequences for every seed and checkpoint, from a stream of random numbers that training never uses."""

    def __init__(self, language: Language, device: torch.device, tokens: int | None = None) -> None:
        self.language, self.device = language, device
        self.sample = language.sample(np.random.default_rng([0]), max((tokens or TOKENS) // language.context, 2))
        self.tokens = torch.as_tensor(self.sample.tokens, device=device)
        self._truth = torch.as_tensor(self.sample.distribution())
        size = max(_CPU_BATCH_TOKENS // language.context, 1) if self.tokens.is_cpu else len(self.tokens)
        self.batches = [slice(start, start + size) for start in range(0, len(self.tokens), size)]

    def smaller(self, language: Language) -> "HeldOut":
        """An eighth as many tokens of `language`, for secondary measurements."""
        return HeldOut(language, self.device, TOKENS // 8)

    @torch.no_grad()
    def logits(self, model: AttentionOnly) -> Logits:
        return torch.cat([model(self.tokens[rows, :-1]).logits for rows in self.batches])

    @torch.no_grad()
    def run_with_cache(self, model: AttentionOnly, hook: StreamHook = lambda layer, stream: stream) -> Activations:
        streams, heads, logits = [], [], []
        scores: dict[str, Tensor] = {}
        for rows in self.batches:
            x, z, patterns = [hook(0, model.embed(self.tokens[rows, :-1]))], [], []
            for i, layer in enumerate(model.layers):
                pattern, output = layer.attend(x[-1])
                x.append(hook(i + 1, x[-1] + layer.out(output.flatten(2))))
                z.append(output)
                patterns.append(pattern)
            for name, score in self.attention_scores(torch.cat(patterns, 1), rows).items():
                scores[name] = scores.get(name, 0) + score.view(len(patterns), -1)
            streams.append(torch.stack(x, 1))
            heads.append(torch.stack(z, 1))
            logits.append(model.finish(x[-1], len(model.layers)))
        return Activations(torch.cat(logits), torch.cat(streams), torch.cat(heads), scores)

    def gaps(self, logits: Logits) -> Float[Tensor, "row position"]:
        """KL(true ‖ model). Its mean is the expected loss minus the entropy."""
        return (torch.xlogy(self._truth, self._truth) - self._truth * logits.cpu().double().log_softmax(-1)).sum(-1)

    def gap(self, logits: Logits) -> float:
        return float(self.gaps(logits).mean())

    def loss(self, logits: Logits) -> float:
        return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten()))

    def closes_correctly(self, logits: Logits) -> Bool[Tensor, "row position"]:
        """Whether the likeliest closing bracket is the one that the language allows."""
        closing = slice(FIRST_SYMBOL + 1, None, 2)
        return logits[..., closing].argmax(-1).cpu() == self._truth[..., closing].argmax(-1)

    def attention_scores(
        self, patterns: Float[Tensor, "row head query key"], rows: slice = slice(None)
    ) -> dict[str, Tensor]:
        """Each head's mean attention on each kind of target. With `rows`, the part of that mean which they give."""
        names, weights = self._target_weights
        return dict(zip(names, (patterns.flatten(2) @ weights[rows].to(patterns)).sum(0).T, strict=True))

    def even_scores(self) -> dict[str, float]:
        """The attention scores of a head that attends evenly to every token so far."""
        causal = torch.ones(self.language.context, self.language.context, device=self.device).tril()
        even = (causal / causal.sum(1, keepdim=True)).expand(len(self.tokens), 1, -1, -1)
        return {name: float(score) for name, score in self.attention_scores(even).items()}

    @cached_property
    def _target_weights(self) -> tuple[list[str], Tensor]:
        """The scores' names, and the weight [row, query × key, score] of each attention probability in each score."""
        pos = np.arange(self.language.context)
        previous = np.broadcast_to(pos[:, None] - pos == 1, (len(self.tokens), len(pos), len(pos)))
        targets = self.sample.targets() | {"previous_token": previous}
        weights = [keys / np.float32(max(keys.any(-1).sum(), 1)) for keys in targets.values()]
        return list(targets), torch.as_tensor(np.stack(weights, -1), device=self.device).flatten(1, 2)


@torch.no_grad()
def diagnose(model: AttentionOnly, held_out: HeldOut, cache: Activations) -> Diagnostics:
    language, gaps = held_out.language, held_out.gaps(cache.logits).mean(1)
    copying = copying_scores(model, language)
    head_costs, layer_costs = ablation_costs(model, held_out, cache)
    scores = cache.attention_scores | {"copying": copying, "ablation_cost": head_costs}
    input_probe = probes = correlations = at_other_periods = None
    if isinstance(held_out.sample, DyckSample):
        depth, streams = torch.as_tensor(held_out.sample.depth), cache.streams.unbind(1)
        correlations = [depth_correlation(stream, depth) for stream in streams[1:]]
        input_probe, *probes = (depth_probe(stream, depth)[0] for stream in streams)
        accuracy = float(held_out.closes_correctly(cache.logits)[depth > 0].double().mean())
        scores["induction"] = _repeated_symbols(held_out).run_with_cache(model).attention_scores["induction"]
    else:
        accuracy, at_other_periods = _repeat_accuracy(held_out, cache.logits), _at_other_periods(model, held_out)
    return Diagnostics(
        gap=float(gaps.mean()),
        gap_error=float(gaps.std() / len(gaps) ** 0.5),
        loss=held_out.loss(cache.logits),
        readout_concentration=float(copying[-1].abs().max() / copying[-1].abs().sum()),
        layers=LayerFigures(ablation_cost=layer_costs.tolist(), depth_correlation=correlations, depth_probe=probes),
        input_depth_probe=input_probe,
        accuracy=accuracy,
        accuracy_at_other_periods=at_other_periods,
        heads={name: score.tolist() for name, score in scores.items()},
    )


@torch.no_grad()
def shown_attention(model: AttentionOnly, cache: Activations) -> Attention:
    patterns = [layer.attend(cache.streams[:1, i, :_SHOWN_POSITIONS])[0][0] for i, layer in enumerate(model.layers)]
    return torch.stack(patterns).mul(100).round().int().tolist()


def shown_tokens(held_out: HeldOut) -> list[str]:
    texts = [*SPECIAL, *held_out.language.symbols]
    return [texts[token] for token in held_out.sample.tokens[0, :-1][:_SHOWN_POSITIONS]]


def even_scores(held_out: HeldOut) -> dict[str, float]:
    """The scores, with induction's, of a head that attends evenly to every token so far."""
    return {"induction": _repeated_symbols(held_out).even_scores()["induction"]} | held_out.even_scores()


def copying_scores(model: AttentionOnly, language: Language) -> HeadScores:
    """How much more W_E W_V W_O W_U raises a token's own logit than its partner bracket's, or any other symbol's."""
    size, scores = len(language.symbols), []
    same = torch.eye(size)
    others = same[torch.arange(size) ^ 1] if isinstance(language, Dyck) else (1 - same) / (size - 1)
    w_e, w_u = model.embedding.weight[FIRST_SYMBOL:], model.lm_head.weight[FIRST_SYMBOL:]
    for layer in model.layers:
        w_v, w_o = layer.qkv.weight.unflatten(0, layer.shape)[2], layer.out.weight.unflatten(1, layer.shape[1:])
        ov_circuit = torch.einsum("ai,hdi,ohd,bo->hab", w_e, w_v, w_o, w_u)
        scores.append((ov_circuit * (same - others).to(ov_circuit)).sum((1, 2)) / size)
    return torch.stack(scores)


def ablation_costs(model: AttentionOnly, held_out: HeldOut, cache: Activations) -> tuple[HeadScores, Tensor]:
    """The rise in loss when each head, and then each whole layer, gives its mean output for that position."""
    means, intact = cache.heads.mean(0), held_out.gap(cache.logits)

    def cost(layer: int, ablated: Tensor) -> float:
        logits = []
        for rows in held_out.batches:
            heads = torch.where(ablated[:, None], means[layer], cache.heads[rows, layer])
            stream = cache.streams[rows, layer] + model.layers[layer].out(heads.flatten(2))
            logits.append(model.finish(stream, layer + 1))
        return held_out.gap(torch.cat(logits)) - intact

    single_heads = torch.eye(means.shape[2], dtype=torch.bool, device=means.device)
    masks = (*single_heads, single_heads.any(0))
    costs = torch.tensor([[cost(layer, mask) for mask in masks] for layer in range(len(means))], dtype=torch.float64)
    return costs[:, :-1], costs[:, -1]


def first_component(stream: Stream) -> Direction:
    """The first principal component, over all rows and positions."""
    return torch.linalg.eigh(stream.cpu().double().flatten(0, 1).T.cov()).eigenvectors[:, -1]


def depth_correlation(stream: Stream, depth: Depth) -> float:
    along = stream.cpu().double() @ first_component(stream)
    return float(torch.stack([along.flatten(), depth.flatten().to(along)]).corrcoef()[0, 1].abs())


def depth_probe(stream: Stream, depth: Depth) -> tuple[float, Direction]:
    """Fits a linear probe on half the sequences, and gives its R² on the other half and its unit direction."""
    (x, x_test), (y, y_test) = ([half.flatten(0, 1) for half in z.cpu().double().chunk(2)] for z in (stream, depth))
    centred = x - x.mean(0)
    covariance = centred.T @ centred
    ridge = _RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance))
    weights = torch.linalg.solve(covariance + ridge, centred.T @ (y - y.mean()))
    error = (x_test - x.mean(0)) @ weights + y.mean() - y_test
    return float(1 - error.square().mean() / y_test.var(correction=0)), weights / weights.norm()


def _repeated_symbols(held_out: HeldOut) -> HeldOut:
    """Sequences of the language's symbols whose second half repeats the first."""
    language = held_out.language
    return held_out.smaller(Induction(language.symbols, (language.context // 2,), language.context))


def _repeat_accuracy(held_out: HeldOut, logits: Logits) -> float:
    assert isinstance(held_out.sample, InductionSample)
    return float((logits.argmax(-1) == held_out.tokens[:, 1:]).cpu().numpy()[held_out.sample.repeats].mean())


def _at_other_periods(model: AttentionOnly, held_out: HeldOut) -> float | None:
    """The accuracy under the periods that the model was not trained on, if there are any."""
    language = held_out.language
    assert isinstance(language, Induction)
    periods = tuple(period for period in range(2, language.context // 2 + 1) if period not in language.periods)
    if not periods:
        return None
    unseen = held_out.smaller(replace(language, periods=periods))
    return _repeat_accuracy(unseen, unseen.logits(model))


def patch_swapped_brackets(source: AttentionOnly, language: Dyck) -> PatchingResult:
    """Gives what `edgewise patch dyck` would for this model."""
    model = load_model(source, symbol_tokenizer(language.symbols))
    task = swapped_brackets(language.k, language.m, language.context)
    examples = (next(task.candidates(task.subtasks[0], i, seed=0, blocks=1)) for i in range(_PATCHED_PAIRS))
    pairs = [noisy_to_clean(i, example, model.tokenizer, task.metric, "error") for i, example in enumerate(examples)]
    placed = [pair.placed(task.subtasks[0].name, 1) for pair in pairs if isinstance(pair, Pair)]
    experiment = Experiment(model.transformer, placed, task.metric, 2048)
    return patch_activations(experiment, model.tokenizer)


@torch.no_grad()
def follow_ups(model: AttentionOnly, held_out: HeldOut) -> FollowUps:
    """The post's interventions on a trained Dyck model: ablating the depth direction, and zeroing the positions.

    Ablating a unit direction u from the stream x that layer 1 reads subtracts ((x − mean) · u) u. Each control uses a
    random unit direction r ⊥ u, in one of two ways, since the post's "of equal norm" may mean either:
    - `random` subtracts ((x − mean) · r) r, which is a far smaller change where u is the direction of most variance;
    - `same_size` subtracts ((x − mean) · u) r, which is a change of the same size.
    """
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
