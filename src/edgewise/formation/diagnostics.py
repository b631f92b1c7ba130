"""What is measured of a model's heads and stream. docs/formation.md defines each figure."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from edgewise.formation.held_out import HeldOut, Observed
from edgewise.formation.languages import FIRST, Brackets, Dyck, Induction, Language
from edgewise.models.attention_only import SPECIAL, AttentionOnly
from edgewise.stats.plain import Json

SHOWN = 24
"""Positions of the sample sequence whose attention is kept."""

_RIDGE = 1e-6


@torch.no_grad()
def diagnose(model: AttentionOnly, held_out: HeldOut, observed: Observed) -> Json:
    language, sample, gaps = held_out.language, held_out.sample, held_out.gaps(observed.logits).mean(1)
    flips, (heads, layers) = copying(model, language), ablation_costs(model, held_out, observed)
    scores = observed.scores | {"copying": flips, "ablation_cost": heads}
    figures: Json = {
        "gap": float(gaps.mean()),
        "gap_error": float(gaps.std() / len(gaps) ** 0.5),
        "loss": held_out.loss(observed.logits),
        "readout_concentration": float(flips[-1].abs().max() / flips[-1].abs().sum()),
        "layers": {"ablation_cost": layers.tolist()},
    }
    if isinstance(sample, Brackets):
        depth, streams = torch.as_tensor(sample.depth), observed.streams.unbind(1)
        figures["layers"]["depth_correlation"] = [depth_correlation(stream, depth) for stream in streams[1:]]
        figures["input_depth_probe"], *figures["layers"]["depth_probe"] = (probe(x, depth)[0] for x in streams)
        figures["accuracy"] = float(held_out.closes_rightly(observed.logits)[depth > 0].double().mean())
        scores["induction"] = _repeats(held_out).observe(model).scores["induction"]
    else:
        assert isinstance(language, Induction)
        figures["accuracy"] = _repeat_accuracy(held_out, observed.logits)
        if others := tuple(p for p in range(2, language.context // 2 + 1) if p not in language.periods):
            elsewhere = held_out.fewer(replace(language, periods=others))
            figures["accuracy_at_other_periods"] = _repeat_accuracy(elsewhere, elsewhere.logits(model))
    patterns = [layer.attend(observed.streams[:1, i, :SHOWN])[0][0] for i, layer in enumerate(model.layers)]
    return figures | {
        "heads": {name: score.tolist() for name, score in scores.items()},
        "attention": torch.stack(patterns).mul(100).round().int().tolist(),
    }


def even_scores(held_out: HeldOut) -> dict[str, float]:
    """The scores of a head that attends evenly to every token so far."""
    return {"induction": _repeats(held_out).even_scores()["induction"]} | held_out.even_scores()


def shown_tokens(held_out: HeldOut) -> list[str]:
    texts = [*SPECIAL, *held_out.language.symbols]
    return [texts[token] for token in held_out.sample.tokens[0, :-1][:SHOWN]]


def copying(model: AttentionOnly, language: Language) -> Tensor:
    """[layer, head]: how much more W_E W_V W_O W_U raises a token than its partner, or than any other symbol."""
    size, scores = len(language.symbols), []
    same = torch.eye(size)
    others = same[torch.arange(size) ^ 1] if isinstance(language, Dyck) else (1 - same) / (size - 1)
    for layer in model.layers:
        values = layer.qkv.weight.unflatten(0, layer.shape)[2]
        out = layer.out.weight.unflatten(1, layer.shape[1:])
        through = torch.einsum(
            "ai,hdi,ohd,bo->hab", model.embedding.weight[FIRST:], values, out, model.lm_head.weight[FIRST:]
        )
        scores.append((through * (same - others).to(through)).sum((1, 2)) / size)
    return torch.stack(scores)


def ablation_costs(model: AttentionOnly, held_out: HeldOut, observed: Observed) -> tuple[Tensor, Tensor]:
    """The rise in loss when a head [layer, head], or a whole layer, gives its mean output for that position."""
    means, base = observed.heads.mean(0), held_out.gap(observed.logits)

    def logits(layer: int, ablated: Tensor, rows: slice) -> Tensor:
        heads = torch.where(ablated[:, None], means[layer], observed.heads[rows, layer])
        return model.finish(observed.streams[rows, layer] + model.layers[layer].out(heads.flatten(2)), layer + 1)

    each = torch.eye(means.shape[2], dtype=torch.bool, device=means.device)
    costs = torch.tensor(
        [
            [held_out.gap(held_out.map(partial(logits, layer, ablated))) - base for ablated in (*each, each.any(0))]
            for layer in range(len(means))
        ],
        dtype=torch.float64,
    )
    return costs[:, :-1], costs[:, -1]


def first_component(stream: Tensor) -> Tensor:
    """The unit direction of most variance, over all rows and positions."""
    return torch.linalg.eigh(_wide(stream).flatten(0, 1).T.cov()).eigenvectors[:, -1]


def depth_correlation(stream: Tensor, depth: Tensor) -> float:
    along = _wide(stream) @ first_component(stream)
    return float(torch.stack([along.flatten(), depth.flatten().to(along)]).corrcoef()[0, 1].abs())


def probe(stream: Tensor, depth: Tensor) -> tuple[float, Tensor]:
    """A linear probe that is fitted on half the sequences: its R² on the other half, and its unit direction."""
    (x, x_test), (y, y_test) = ([half.flatten(0, 1) for half in _wide(z).chunk(2)] for z in (stream, depth))
    centred = x - x.mean(0)
    covariance = centred.T @ centred
    ridge = _RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance))
    weights = torch.linalg.solve(covariance + ridge, centred.T @ (y - y.mean()))
    error = (x_test - x.mean(0)) @ weights + y.mean() - y_test
    return float(1 - error.square().mean() / y_test.var(correction=0)), weights / weights.norm()


def _repeats(held_out: HeldOut) -> HeldOut:
    """Random symbols of the language, twice over."""
    language = held_out.language
    return held_out.fewer(Induction(language.symbols, (language.context // 2,), language.context))


def _repeat_accuracy(held_out: HeldOut, logits: Tensor) -> float:
    assert not isinstance(held_out.sample, Brackets)
    return float((logits.argmax(-1) == held_out.tokens[:, 1:]).cpu().numpy()[held_out.sample.repeats].mean())


def _wide(x: Tensor) -> Tensor:
    return x.cpu().double()
