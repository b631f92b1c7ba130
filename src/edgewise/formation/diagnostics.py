"""What is measured of a model's heads and residual stream. docs/formation.md defines each figure."""

from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from edgewise.formation.held_out import Activations, HeadScores, HeldOut, Logits, Stream
from edgewise.formation.languages import FIRST_SYMBOL, Dyck, DyckSample, Induction, InductionSample, Language
from edgewise.models.loading.attention_only import SPECIAL, AttentionOnly
from edgewise.store.formation import Attention, Diagnostics, LayerFigures

_SHOWN_POSITIONS = 24  # of the one sequence whose attention patterns are kept
_RIDGE = 1e-6

Depth = Int[Tensor, "row position"]
Direction = Float[Tensor, " d_model"]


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
