"""The report of several training runs, with every seed shown."""

from collections.abc import Iterator, Sequence

from edgewise.report.figures import Figure
from edgewise.report.steps import PANEL, gap_axis, step_axis
from edgewise.report.style import FAINT, GREY, category, guide, layers, mark, number, panels, rounded, tips, where
from edgewise.report.tables import MISSING, Table, figure
from edgewise.stats.plain import Json

_TITLES = {
    "gap": "gap (nats)",
    "correlation": "depth: first component",
    "probe": "depth: probe's R²",
    "concentration": "readout concentration",
    "cost": "last layer's cost (nats)",
    "stability": "stability by depth",
}
_SEED = category("seed", "seed", legend={"orient": "top", "columns": 12})


def evidence(summary: Json) -> Iterator[Figure | Table]:
    models = summary["models"]
    groups = list(dict.fromkeys(model["group"] for model in models))
    yield _curves(models, groups)
    yield _outcomes(models, groups)
    yield models_table(summary)


def models_table(summary: Json) -> Table:
    rows = [
        [
            model["group"],
            str(model["arguments"]["seed"]),
            f"{model['arguments']['steps']:,}",
            MISSING if model["reached"] is None else f"{model['reached']:,}",
            *(figure(value, ".4f" if name == "gap" else ".2f") for name, value in _outcome(model).items()),
        ]
        for model in summary["models"]
    ]
    target = summary["models"][0]["arguments"]["target_gap"]
    caption = "Depth is read after layer 0. Each model's folder has a report of its own."
    return Table("The models", caption, ["model", "seed", "steps", f"reached {target:g} by", *_TITLES.values()], rows)


def _outcome(model: Json) -> Json:
    last, layers = model["last"], model["last"]["layers"]
    return {
        "gap": model["gap"],
        "correlation": layers.get("depth_correlation", [None])[0],
        "probe": layers.get("depth_probe", [None])[0],
        "concentration": last["readout_concentration"],
        "cost": layers["ablation_cost"][-1],
        "stability": last["stability"].get("depth", {}).get("value"),
    }


def _curves(models: Sequence[Json], groups: Sequence[str]) -> Figure:
    rows = [
        {"panel": groups.index(model["group"]), "model": model["group"], "seed": model["arguments"]["seed"]}
        | {
            "step": [point["step"] for point in model["curve"]],
            "gap": [rounded(point["gap"]) for point in model["curve"]],
        }
        for model in models
    ]
    x, target = step_axis(max(row["step"][-1] for row in rows)), models[0]["arguments"]["target_gap"]
    charts = [
        layers(
            guide("rule", {"color": GREY, "strokeDash": [4, 3]}, y=target),
            mark(
                "line",
                {"strokeWidth": 1.2},
                steps=[where(f"datum.panel == {i}"), {"flatten": ["step", "gap"]}],
                x=x,
                y=gap_axis(None if i % 3 else "gap (nats)"),
                color=_SEED,
                tooltip=tips("seed", step=",d", gap=".4f"),
            ),
            **PANEL,
            title=group,
        )
        for i, group in enumerate(groups)
    ]
    caption = "Each line is one seed's held-out loss above the least that is possible. The dashed line is the target."
    chart = panels(charts, 3, resolve={"scale": {"y": "shared"}}, spacing=14)
    return Figure("gaps", "The gap over training", caption, chart, {"curves": rows})


def _outcomes(models: Sequence[Json], groups: Sequence[str]) -> Figure:
    rows = [
        {"model": model["group"], "seed": model["arguments"]["seed"]}
        | {name: rounded(value) for name, value in _outcome(model).items()}
        for model in models
    ]
    names = [name for name in _TITLES if any(row[name] is not None for row in rows)]
    charts = [
        mark(
            "point",
            {"opacity": 0.8, "size": 45},
            x=gap_axis() if name == "gap" else number(name, _TITLES[name], axis={"tickCount": 3}),
            y=category("model", None, groups, axis={"labels": i % 3 == 0, "grid": True, "gridColor": FAINT}),
            color=_SEED,
            tooltip=tips("model", "seed", **{name: ".4~g"}),
        )
        | {"width": 165, "height": 20 * len(groups)}
        for i, name in enumerate(names)
    ]
    caption = "Each point is one seed's last checkpoint. Two models differ only if their seeds lie apart."
    return Figure("outcomes", "Where each seed ended", caption, panels(charts, 3), {"models": rows})
