"""The maps of activation patching, and the ablation of a trained Dyck model's depth direction."""

import json
from collections.abc import Iterator

import altair as alt

from edgewise.methods.patching_result import PatchingResult
from edgewise.report.figures import Figure, Row, rounded
from edgewise.report.grids import Categories, Grid
from edgewise.report.style import DASHED_LINE, GREY, RED, layered, panelled, tooltip
from edgewise.report.tables import HEAD_SCORES, patched_heads, recoveries
from edgewise.store.formation import FollowUps, Outcome

_CHANGES = ["ablated", "random directions", "random, of the same size"]


def patching_figures(patching: PatchingResult) -> Iterator[Figure]:
    # The position keeps two equal tokens apart, and JSON's quotes show a token's spaces and line breaks.
    labels = patching.parts or [
        f"{json.dumps(token, ensure_ascii=False)} {position}".replace(" -", " −")
        for position, token in zip(patching.positions, patching.tokens, strict=True)
    ]
    if patching.spans:
        labels = [f"{span}: {label}" for span, label in zip(patching.spans, labels, strict=True)]
    stream = [cell | {"position": labels[column]} for column, cell in recoveries(patching.stream)]
    layers = range(len(patching.stream.recovery))[::-1]
    title = "part of the prompt" if patching.parts else "commonest token, and its position from the prompt's end"
    details = tooltip("layer", "position", recovery=".3f", error=".3f")
    grid = Grid(Categories("position", title, labels), Categories("layer", "read by layer", layers), details)
    chart = grid.heat_map("recovery", ".0%", signed=True)
    caption = "The share of the clean run's metric that comes back when its residual stream is patched in at one place."
    yield Figure("patched-stream", "Patching the residual stream", caption, chart, {"stream": stream})

    heads = patched_heads(patching)
    numbers = Categories("head", "head", sorted({cell["head"] for cell in heads}))
    details = tooltip("node", "place", recovery=".3f", error=".3f")
    base = Grid(numbers, Categories("layer", "layer", layers), details, 270).heat_map("recovery", ".0%", signed=True)
    maps = [base.transform_filter(place=place).properties(title=f"at the {place}") for place in patching.heads]
    caption = "The same for one head's output, patched where the two prompts differ or where the answer is predicted."
    yield Figure("patched-heads", "Patching heads", caption, panelled(*maps, columns=2), {"heads": heads})


def depth_direction_figure(follow_ups: FollowUps) -> Figure:
    rows = [
        {"direction": direction, "change": change, **_summed_over_heads(outcome)}
        for direction, ablation in follow_ups.depth_directions.items()
        for change, outcomes in zip(_CHANGES, ([ablation.ablated], ablation.random, ablation.same_size), strict=True)
        for outcome in outcomes
    ]
    colour = alt.expr(f"datum.change == 'ablated' ? '{RED}' : '{GREY}'")
    intact, panels = _summed_over_heads(follow_ups.intact), []
    for direction, heading in ("component", "the first component"), ("probe", "the probe's direction"):
        points = alt.Chart().transform_filter(direction=direction).mark_point(opacity=0.7, size=40, color=colour)
        for name in "gap", "bracket_match", "bracket_match_predicting":
            x = alt.X(f"{name}:Q", title=HEAD_SCORES.get(name, "gap (nats)")).scale(zero=False, padding=8)
            y = alt.Y("change:N", title=None).scale(domain=_CHANGES).axis(labels=name == "gap")
            details = tooltip("direction", "change", **{name: ".4~g"})
            layers = DASHED_LINE.encode(alt.XDatum(intact[name])), points.encode(x.axis(tickCount=3), y, details)
            panels.append(layered(*layers, width=165, height=70, title=heading if name == "gap" else " "))
    caption = (
        "A direction matters if its coloured point lies beyond the grey ones. Scores are summed over the last layer. "
        "The dashed line is the intact model, on the eighth of the held-out sequences that the follow-ups use."
    )
    chart = panelled(*panels, columns=3)
    return Figure("depth-direction", "Ablating the depth direction", caption, chart, {"ablations": rows})


def _summed_over_heads(outcome: Outcome) -> Row:
    return {name: rounded(sum(value) if isinstance(value, list) else value) for name, value in outcome}
