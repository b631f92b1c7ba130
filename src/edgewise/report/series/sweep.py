"""The models of a sweep: each seed's gap over training, and where it ended."""

from collections.abc import Sequence

import altair as alt

from edgewise.report.figures import (
    MISSING,
    Figure,
    Row,
    Table,
    format_number,
    rounded,
)
from edgewise.report.series.train import gap_axis
from edgewise.report.style import (
    DASHED_LINE,
    log_steps,
    panel,
    panelled,
    tooltip,
)
from edgewise.store.formation import SweptModel

_BY_SEED = alt.Chart().encode(alt.Color("seed:N", legend={"orient": "top", "columns": 12}))
OUTCOME_TITLES = {
    "gap": "gap (nats)",
    "correlation": "depth: first component",
    "probe": "depth: probe's R²",
    "concentration": "readout concentration",
    "cost": "last layer's cost (nats)",
    "stability": "stability by depth",
}


def sweep_figures(models: Sequence[SweptModel]) -> list[Figure]:
    groups = list(dict.fromkeys(model.group for model in models))
    return [_seed_curves(models, groups), _seed_outcomes(models, groups)]


def _seed_curves(models: Sequence[SweptModel], groups: list[str]) -> Figure:
    rows: list[Row] = [
        {"_panel": groups.index(model.group), "model": model.group, "seed": model.arguments["seed"]}
        | {"step": [point.step for point in model.curve], "gap": [rounded(point.gap) for point in model.curve]}
        for model in models
    ]
    lines = _BY_SEED.transform_flatten(["step", "gap"]).mark_line(strokeWidth=1.2)
    lines = lines.encode(
        log_steps(max(row["step"][-1] for row in rows)), tooltip("model", "seed", step=",d", gap=".4f")
    )
    target, panels = DASHED_LINE.encode(alt.YDatum(models[0].arguments["target_gap"])), []
    for i, group in enumerate(groups):
        y = alt.Y("gap:Q", **gap_axis(None if i % 3 else "gap (nats)"))
        panels.append(panel(group, target, lines.transform_filter(f"datum._panel == {i}").encode(y)))
    caption = "Each line is one seed's held-out loss minus the least possible loss. The dashed line is the target."
    chart = panelled(*panels, columns=3, spacing=14).resolve_scale(y="shared")
    return Figure("gaps", "The gap over training", caption, chart, {"curves": rows})


def _seed_outcomes(models: Sequence[SweptModel], groups: list[str]) -> Figure:
    rows = [
        {"model": model.group, "seed": model.arguments["seed"]}
        | {name: rounded(value) for name, value in outcomes(model).items()}
        for model in models
    ]
    names = [name for name in OUTCOME_TITLES if any(row[name] is not None for row in rows)]
    points, panels = _BY_SEED.mark_point(opacity=0.8, size=45).properties(width=165, height=20 * len(groups)), []
    for i, name in enumerate(names):
        x = alt.X(f"{name}:Q", title=OUTCOME_TITLES[name], axis={"tickCount": 3})
        if name == "gap":
            x = alt.X("gap:Q", **gap_axis())
        y = alt.Y("model:N", title=None, scale={"domain": groups}, axis={"labels": i % 3 == 0, "grid": True})
        panels.append(points.encode(x, y, tooltip("model", "seed", **{name: ".4~g"})))
    caption = "Each point is one seed's last checkpoint. Two models differ only if their seeds lie apart."
    chart, tables = panelled(*panels, columns=3), {"": ["model", "seed"]}
    return Figure("outcomes", "Where each seed ended", caption, chart, {"models": rows}, tables=tables)


def outcomes(model: SweptModel) -> dict[str, float | None]:
    """The figures of `OUTCOME_TITLES` at a model's last checkpoint."""
    last, layers = model.last, model.last.layers
    return {
        "gap": model.gap,
        "correlation": layers.depth_correlation[0] if layers.depth_correlation else None,
        "probe": layers.depth_probe[0] if layers.depth_probe else None,
        "concentration": last.readout_concentration,
        "cost": layers.ablation_cost[-1],
        "stability": last.stability["depth"].value if "depth" in last.stability else None,
    }


def swept_models(models: Sequence[SweptModel]) -> Table:
    rows = [
        [
            *(model.group, str(model.arguments["seed"]), f"{model.arguments['steps']:,}"),
            MISSING if model.reached is None else f"{model.reached:,}",
            *(format_number(value, ".4f" if name == "gap" else ".2f") for name, value in outcomes(model).items()),
        ]
        for model in models
    ]
    columns = ["model", "seed", "steps", f"reached {models[0].arguments['target_gap']:g} by", *OUTCOME_TITLES.values()]
    return Table("The models", "Depth is read after layer 0. Each model's folder has its own report.", columns, rows)
