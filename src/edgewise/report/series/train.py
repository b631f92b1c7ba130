"""What `train` measured of one model: its gap, heads, layers and circuit."""

from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt

from edgewise.circuits.soft import helping_sign
from edgewise.findings.circuit import sign_sentence
from edgewise.report.drawing import circuits_figure
from edgewise.report.figures import Control, Figure, Row, Section, Table, choice, format_number, rounded
from edgewise.report.nodes import heads
from edgewise.report.positions import patching_figures
from edgewise.report.series.attention import attention_figure
from edgewise.report.series.track import series_sections, settled_mark, shares_of
from edgewise.report.style import (
    DASHED_LINE,
    GREY,
    ONE_ROW,
    ORANGE,
    RED,
    WIDTH,
    dataset,
    layered,
    log_steps,
    panel,
    panelled,
    restyled,
    selection,
    tooltip,
    y_of,
)
from edgewise.store.formation import CheckpointSummary, FollowUps, Outcome, TrainingSummary

_LAYER_TITLES = {
    "depth_correlation": "depth: first component",
    "depth_probe": "depth: probe's R²",
    "ablation_cost": "cost of ablation (nats)",
}
_HEAD_MEANINGS = {
    "bracket_match": (
        "Bracket-match is its attention from a closing bracket to the matching open one, and type-match to any open "
        'one of that type. "Predicting" measures it one token earlier, where the closing bracket is predicted.'
    ),
    "induction": "Induction is its attention to the token that followed the last occurrence of the current one.",
    "copying": "Copying is above zero where it raises the logit of the token that it attends to.",
    "ablation_cost": "The cost is the rise in loss when it is ablated.",
}
_MODEL_TITLES = {"readout_concentration": "readout concentration", "likeness": "similarity to last"}
_WIDE: dict[str, Any] = {"width": WIDTH, "height": 220}

_CHANGES = ["ablated", "random directions", "random, of the same size"]
HEAD_SCORES = {
    "bracket_match": "bracket-match",
    "bracket_match_predicting": "bracket-match, predicting",
    "type_match": "type-match",
    "type_match_predicting": "type-match, predicting",
    "previous_token": "previous token",
    "induction": "induction",
    "copying": "copying",
    "ablation_cost": "cost of ablation (nats)",
}


def training_sections(run: TrainingSummary) -> Iterator[Section]:
    """The course leads, since it shows when the scores settled."""
    series = {section.name: section for section in series_sections(run.series, run.graph)} if run.series else {}
    if "course" in series:
        yield series.pop("course")
    yield gap_figure(run)
    yield head_scores_figure(run)
    yield trained_heads(run)
    yield from series.values()
    yield from checkpoint_figures(run)
    if run.follow_ups:
        yield zeroed_positions(run.follow_ups)


def gap_axis(title: str | None = "gap (nats)") -> dict[str, Any]:
    scale = alt.Scale(type="log", nice=False, padding=8)
    return {"title": title, "scale": scale, "axis": alt.Axis(format="~g", tickCount=4, labelSeparation=4)}


def _details(field: str, title: str, *names: str, format: str = ".3f") -> list[alt.Tooltip]:
    """A curve's tooltip: which curve it is, the step, and the value."""
    return [*tooltip(*names, step=",d"), alt.Tooltip(f"{field}:Q", title=title, format=format)]


def _step_slider(run: TrainingSummary) -> Control:
    steps = [f"{point.step:,}" for point in run.checkpoints]
    return choice("checkpoint", "step", steps, len(steps) - 1, is_slider=True)


def gap_figure(run: TrainingSummary) -> Figure:
    rows = [{"step": point.step, "gap": rounded(point.gap)} for point in run.curve]
    steps = [point.step for point in run.checkpoints]
    x, y = log_steps(steps[-1]), alt.Y("gap:Q", **gap_axis())
    line = alt.Chart().mark_line().encode(x, y, tooltip(step=",d", gap=".4f"))
    target = DASHED_LINE.encode(alt.YDatum(run.arguments["target_gap"]))
    chosen = (
        selection(ONE_ROW)
        .mark_rule(color=ORANGE)
        .encode(alt.XDatum(alt.expr(f"{steps}[checkpoint]"), type="quantitative"))
    )
    caption = (
        "The gap is how far the expected loss on held-out sequences is above the least that is possible. The level "
        "dashed line is the target. The slider also moves the circuit and the attention below."
    )
    chart = layered(target, chosen, *(settled_mark(run.series, x) if run.series else ()), line, **_WIDE)
    title, controls = "The gap over training", [_step_slider(run)]
    return Figure("gap", title, caption, chart, {"curve": rows}, controls, selecting=["checkpoint"])


def head_scores_figure(run: TrainingSummary) -> Figure:
    last = run.checkpoints[-1]
    names = [name for name in HEAD_SCORES if name in last.heads]
    rows = [
        {"step": point.step, "node": node, "layer": layer, "head": head}
        | {name: rounded(point.heads[name][layer][head]) for name in names}
        for point in run.checkpoints
        for node, layer, head in heads(run.graph)
    ]
    legend = alt.Legend(orient="top", symbolType="stroke")
    colour = alt.Color("head:N", legend=legend)
    dashes = alt.StrokeDash("layer:N", sort="descending", legend=legend)
    lines, panels = alt.Chart().mark_line(strokeWidth=1.6).encode(log_steps(last.step), colour, dashes), []
    for name in names:
        baseline = ONE_ROW.mark_rule(color=GREY).encode(alt.YDatum(run.even_scores.get(name, 0)))
        details = _details(name, HEAD_SCORES[name], "node")
        panels.append(panel(HEAD_SCORES[name], baseline, lines.encode(y_of(name), details)))
    caption = " ".join(["Each line is a head.", *(_HEAD_MEANINGS[name] for name in names if name in _HEAD_MEANINGS)])
    caption += " The grey line is zero or, for a measure of attention, what even attention scores."
    chart, tables = panelled(*panels, columns=3), {"": ["node", "step"]}
    return Figure("head-scores", "Each head over training", caption, chart, {"heads": rows}, tables=tables)


def checkpoint_figures(run: TrainingSummary) -> Iterator[Figure]:
    yield _layers(run)
    sign = helping_sign(run.metric)
    circuits = [{e: sign * x for e, x in zip(run.edges, point.circuit, strict=True)} for point in run.checkpoints]
    caption = f"These are exact scores under {run.metric}. {sign_sentence('exact', run.metric)}"
    title, details = "The circuit over training", shares_of(run.series) if run.series else None
    yield circuits_figure("circuit", title, caption, circuits, run.graph, _step_slider(run), details=details)
    yield attention_figure(run, _step_slider(run))
    if run.checkpoints[-1].stability:
        yield _subtasks(run.checkpoints)
    if run.checkpoints[-1].withheld:
        yield _withheld(run.checkpoints)
    if run.patching:
        yield from patching_figures(run.patching)
    if run.follow_ups:
        yield depth_direction_figure(run.follow_ups)


def _layers(run: TrainingSummary) -> Figure:
    """A summary that has a `series` shows the similarity with that."""
    points = run.checkpoints
    titles = {name: title for name, title in _MODEL_TITLES.items() if name != "likeness" or not run.series}
    names = [name for name in _LAYER_TITLES if getattr(points[-1].layers, name)]
    layers = [
        {"step": point.step, "layer": layer} | {name: rounded(getattr(point.layers, name)[layer]) for name in names}
        for point in points
        for layer in range(len(point.layers.ablation_cost))
    ]
    model = [{"step": point.step} | {name: rounded(getattr(point, name)) for name in titles} for point in points]
    x = log_steps(points[-1].step)
    by_layer = alt.Chart().mark_line().encode(x, alt.Color("layer:N", legend={"orient": "top"}))
    whole = dataset("model").mark_line(color=GREY).encode(x)
    panels = [panel(_LAYER_TITLES[f], by_layer.encode(y_of(f), _details(f, _LAYER_TITLES[f], "layer"))) for f in names]
    panels += [panel(title, whole.encode(y_of(f), _details(f, title))) for f, title in titles.items()]
    caption = "Depth is read from the residual stream after each layer. " if "depth_probe" in names else ""
    caption += (
        "A layer that costs nothing to ablate is unused. Readout concentration is the largest head's part of the last "
        "layer's copying scores."
    )
    if not run.series:
        caption += (
            " This run's similarity has the same examples on both sides, which flatters it. Repeat its command to "
            "measure it on different ones."
        )
    chart, data = panelled(*panels, columns=3), {"layers": layers, "model": model}
    tables = {"layers": ["layer", "step"], "model": ["step"]}
    return Figure("layers", "Each layer over training", caption, chart, data, tables=tables)


def _subtasks(points: Sequence[CheckpointSummary]) -> Figure:
    subtasks: list[Row] = [
        {"step": point.step, "partition": name.split()[0], "subtask": name.split()[1]}
        | {"accuracy": rounded(subtask.accuracy), "likeness": rounded(subtask.likeness)}
        for point in points
        for name, subtask in point.subtasks.items()
    ]
    stability: list[Row] = [
        {"step": point.step, "partition": partition}
        | {key: rounded(getattr(estimate, key)) for key in ("value", "low", "high", "ceiling")}
        for point in points
        for partition, estimate in point.stability.items()
    ]
    x = log_steps(points[-1].step)
    rows = [_partition_panels(partition, subtasks, x) for partition in points[-1].stability]
    chart = panelled(*rows, columns=1).resolve_scale(color="independent").resolve_legend(color="independent")
    caption = "Each line is a subtask. Stability has its 95% interval, and its noise ceiling is dashed."
    data = {"subtasks": subtasks, "stability": stability}
    tables = {"subtasks": ["partition", "subtask", "step"], "stability": ["partition", "step"]}
    return Figure("subtasks", "Accuracy and stability over training", caption, chart, data, tables=tables)


def _partition_panels(partition: str, subtasks: Sequence[Row], x: alt.X) -> alt.ConcatChart:
    names = list(dict.fromkeys(row["subtask"] for row in subtasks if row["partition"] == partition))
    scheme = alt.SchemeParams("viridis", extent=[0, 0.9], count=max(len(names), 2))
    colour = alt.Color(
        "subtask:O", title=partition, scale={"domain": names, "scheme": scheme}, legend={"orient": "top", "columns": 10}
    )
    lines = alt.Chart().transform_filter(partition=partition).mark_line().encode(x, colour)
    stability = dataset("stability").transform_filter(partition=partition).encode(x)
    panels = [
        panel(title, lines.encode(y_of(field, scale={"zero": False}), _details(field, title, "partition", "subtask")))
        for field, title in (("accuracy", "closing accuracy"), ("likeness", _MODEL_TITLES["likeness"]))
    ]
    details = [*_details("value", "stability", "partition"), *tooltip(low=".3f", high=".3f", ceiling=".3f")]
    band = stability.mark_area(opacity=0.25).encode(y_of("low", scale={"zero": False}), alt.Y2("high"))
    ceiling = stability.mark_line(color=GREY, strokeDash=[3, 3]).encode(y_of("ceiling"), details)
    panels.append(
        panel(f"stability by {partition}", band, ceiling, stability.mark_line().encode(y_of("value"), details))
    )
    return panelled(*panels, columns=3)


def _withheld(points: Sequence[CheckpointSummary]) -> Figure:
    rows = [
        {"step": point.step, "measure": name, "value": rounded(value)}
        for point in points
        if point.withheld
        for name, value in (
            ("accuracy where withheld", point.withheld.accuracy),
            ("accuracy elsewhere", point.withheld.other_accuracy),
            ("similarity of their scores", point.withheld.similarity.value),
        )
    ]
    chart = (
        alt.Chart(**_WIDE)
        .mark_line()
        .encode(
            log_steps(points[-1].step),
            alt.Y("value:Q", title="accuracy, or similarity"),
            alt.Color("measure:N", title=None, sort=None, legend={"orient": "top"}),
            tooltip("measure", step=",d", value=".3f"),
        )
    )
    caption = "The similarity is between the scores of the subtasks whose loss was withheld and those of the others."
    return Figure("withheld", "Generalisation", caption, chart, {"withheld": rows})


def depth_direction_figure(follow_ups: FollowUps) -> Figure:
    rows = [
        {"direction": direction, "change": change, "draw": draw, **_summed_over_heads(outcome)}
        for direction, ablation in follow_ups.depth_directions.items()
        for change, outcomes in zip(_CHANGES, ([ablation.ablated], ablation.random, ablation.same_size), strict=True)
        for draw, outcome in enumerate(outcomes, 1)
    ]
    colour = alt.expr(f"datum.change == 'ablated' ? '{RED}' : '{GREY}'")
    intact, panels = _summed_over_heads(follow_ups.intact), []
    for direction, heading in ("component", "the first component"), ("probe", "the probe's direction"):
        points = alt.Chart().transform_filter(direction=direction).mark_point(opacity=0.7, size=40, color=colour)
        for name in "gap", "bracket_match", "bracket_match_predicting":
            x = alt.X(f"{name}:Q", title=HEAD_SCORES.get(name, "gap (nats)"), scale={"zero": False, "padding": 8})
            y = alt.Y("change:N", title=None, scale={"domain": _CHANGES}, axis={"labels": name == "gap"})
            details = tooltip("direction", "change", "draw", **{name: ".4~g"})
            layers = (
                DASHED_LINE.encode(alt.XDatum(intact[name])),
                points.encode(restyled(x, axis={"tickCount": 3}), y, details),
            )
            panels.append(layered(*layers, width=165, height=70, title=heading if name == "gap" else " "))
    caption = (
        "A direction matters if its coloured point lies beyond the grey ones. Scores are summed over the last layer. "
        "The dashed line is the intact model, on the eighth of the held-out sequences that the follow-ups use."
    )
    chart, tables = panelled(*panels, columns=3), {"": ["direction", "change", "draw"]}
    return Figure("depth-direction", "Ablating the depth direction", caption, chart, {"ablations": rows}, tables=tables)


def _summed_over_heads(outcome: Outcome) -> Row:
    return {name: rounded(sum(value) if isinstance(value, list) else value) for name, value in outcome}


def trained_heads(run: TrainingSummary) -> Table:
    last = run.checkpoints[-1]
    names = [name for name in HEAD_SCORES if name in last.heads]
    rows = [
        [node, *(format_number(last.heads[name][layer][head], ".3f") for name in names)]
        for node, layer, head in heads(run.graph)
    ]
    rows.append(["even", *(format_number(run.even_scores.get(name), ".3f") for name in names)])
    caption = "The last row is the score of a head that attends evenly to every token so far."
    return Table(f"The heads at step {last.step:,}", caption, ["head", *(HEAD_SCORES[name] for name in names)], rows)


def zeroed_positions(follow_ups: FollowUps) -> Table:
    names = [name for name in HEAD_SCORES if hasattr(follow_ups.intact, name)]
    rows = [
        [label, format_number(outcome.gap, ".4f"), format_number(outcome.accuracy, ".1%")]
        + [", ".join(map(format_number, getattr(outcome, name))) for name in names]
        for label, outcome in (("intact", follow_ups.intact), ("no positions", follow_ups.no_positions))
    ]
    caption = (
        "A model that matches brackets by content alone keeps its accuracy, which here leaves out distance 1. "
        "Scores are those of the last layer's heads. The follow-ups use an eighth of the held-out sequences, so the "
        "intact model's gap here differs a little from the one at the top of the page."
    )
    columns = ["model", "gap", "accuracy", *(HEAD_SCORES[name] for name in names)]
    return Table("Zeroing the positions", caption, columns, rows)
