"""The tables of a summary, as text, for the page and the terminal. A table that does not apply has no rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from edgewise.methods.patching_result import PatchingResult, Recovery
from edgewise.report.figures import Control, Row, rounded
from edgewise.report.nodes import heads
from edgewise.stats.estimates import Interval
from edgewise.stats.results import Differences, RunRow
from edgewise.store.claims import Reproduction
from edgewise.store.formation import FollowUps, SweptModel, TrainingSummary
from edgewise.store.summaries import RunSummary

if TYPE_CHECKING:
    import pandas as pd

MISSING = "–"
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
OUTCOME_TITLES = {
    "gap": "gap (nats)",
    "correlation": "depth: first component",
    "probe": "depth: probe's R²",
    "concentration": "readout concentration",
    "cost": "last layer's cost (nats)",
    "stability": "stability by depth",
}


class FormattedNumber(str):
    exact: dict[str, float]
    """The unrounded value and the ends of its interval, by the suffix of their columns in `Table.frame`."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    control: Control | None = None
    """On the page, the table follows this control. `rows` are those at its start."""
    rows_at: Callable[[Any], Sequence[Sequence[str]]] | None = field(default=None, compare=False)

    def frame(self) -> "pd.DataFrame":
        """The table with unrounded numbers, and the ends of an interval in columns of their own."""
        import pandas as pd

        rows = [
            {
                column + suffix: value
                for column, cell in zip(self.columns, row, strict=True)
                for suffix, value in getattr(cell, "exact", {"": cell}).items()
            }
            for row in self.rows
        ]
        return pd.DataFrame(rows)


def format_number(value: float | None, spec: str = ".2f") -> str:
    return _formatted(MISSING if value is None else _without_negative_zero(format(value, spec)), {"": value})


def format_interval(interval: Interval, spec: str = ".2f") -> str:
    value, low, high = interval.value, interval.low, interval.high
    text = format_number(value, spec) + (
        "" if low is None else f" ({format_number(low, spec)} to {format_number(high, spec)})"
    )
    return _formatted(text, {"": value, " low": low, " high": high})


def format_p(p: float | None) -> str:
    return _formatted("< 0.001" if p is not None and p < 0.001 else format_number(p, ".3f"), {"": p})


def _without_negative_zero(text: str) -> str:
    return text.removeprefix("-") if not text.strip("-0.%") else text


def _formatted(text: str, exact: dict[str, float | None]) -> str:
    number = FormattedNumber(text)
    number.exact = {suffix: math.nan if value is None else value for suffix, value in exact.items()}
    return number


def claims(summary: Reproduction) -> Table:
    rows = [[claim.claim, claim.measured, claim.verdict] for claim in summary.claims]
    caption = "A publication's figures are of its own models, so a result on another model does not refute them."
    return Table("The publication's claims", caption, ["claim", "measured here", "verdict"], rows)


def verification(run: RunSummary) -> Table:
    rows = [
        [
            *(check.subtask or "all", edges, format_number(agreement.edges, "d")),
            *map(format_number, (agreement.spearman, agreement.pearson)),
            format_number(agreement.same_sign, ".0%"),
        ]
        for check in run.verification or ()
        for edges, agreement in (("top", check.top), ("random", check.random))
    ]
    caption = "How well estimated scores agree with exact patching. Under a KL metric, their magnitudes are compared."
    return Table("Verification", caption, ["subtask", "edges", "count", "Spearman", "Pearson", "same sign"], rows)


def differences_table(pair: Differences) -> Table:
    rows = [
        [kind, gap.name, f"{gap.a:z.3f}", f"{gap.b:z.3f}", f"{gap.difference:z.3f} ± {format_number(gap.error, '.3f')}"]
        for kind, gaps in (("edge", pair.edges), ("head", pair.heads), ("layer", pair.layers))
        for gap in gaps[:5]
    ]
    caption = "Scores as shares of each circuit's top edges, with standard errors. The largest gaps are biased upward."
    columns = ["kind", "name", pair.a, pair.b, "difference"]
    return Table(f"Where {pair.a} and {pair.b} differ most", caption, columns, rows)


def runs(compared: Sequence[RunRow]) -> Table:
    rows = [
        [
            *(run.name, format_number(run.n, "g"), format_number(run.accuracy, ".0%")),
            *(format_number(run.response_tokens, ".1f"), format_number(run.scored_tokens, ".1f")),
            *(format_number(run.ceiling), format_interval(run.stability)),
        ]
        for run in compared
    ]
    caption = (
        "More examples or scored tokens mean less noise, which alone raises stability. Brackets hold 95% intervals."
    )
    columns = ["run", "n", "accuracy", "response tokens", "scored tokens", "ceiling", "stability"]
    return Table("Runs", caption, columns, rows)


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


def recoveries(patched: Recovery) -> Iterator[tuple[int, Row]]:
    """Each cell of a patching map, with its column."""
    for layer, (values, errors) in enumerate(zip(patched.recovery, patched.error, strict=True)):
        for column, (value, error) in enumerate(zip(values, errors, strict=True)):
            yield column, {"layer": layer, "recovery": rounded(value), "error": rounded(error)}


def patched_heads(patching: PatchingResult) -> list[Row]:
    maps = patching.heads.items()
    return [
        {"place": place, "node": patching.node_name(cell["layer"], head), "head": head} | cell
        for place, patched in maps
        for head, cell in recoveries(patched)
    ]


def strongest_heads(patching: PatchingResult) -> Table:
    rows = [
        [cell["node"], cell["place"]] + [format_number(cell[key], ".0%") for key in ("recovery", "error")]
        for cell in sorted(patched_heads(patching), key=lambda cell: -abs(cell["recovery"] or 0))[:10]
    ]
    caption = "A head with a negative recovery works against the answer."
    return Table("The heads of most effect", caption, ["head", "patched at", "recovery", "standard error"], rows)
