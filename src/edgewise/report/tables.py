"""The tables of a summary, as text, for the page and for the terminal. Needs no plotting library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgewise.runs.folder import Json

MISSING = "–"


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def figure(value: float | None, form: str = ".2f") -> str:
    return MISSING if value is None else format(value, form)


def with_interval(estimate: Json, form: str = ".2f") -> str:
    if estimate["low"] is None:
        return figure(estimate["value"], form)
    return f"{estimate['value']:{form}} ({estimate['low']:{form}} to {estimate['high']:{form}})"


def p_figure(p: float | None) -> str:
    return "< 0.001" if p is not None and p < 0.001 else figure(p, ".3f")


def claims(summary: Json) -> Iterator[Table]:
    if "claims" in summary:
        rows = [[claim["claim"], claim["measured"], claim["verdict"]] for claim in summary["claims"]]
        caption = "The paper's figures are of its own models. Another model's result is no reproduction of them."
        yield Table("The paper's claims", caption, ["claim", "measured here", "verdict"], rows)


def main_tables(summary: Json) -> Iterator[Table]:
    if "families" in summary:
        yield _subtasks(summary)
    elif "top_edges" in summary:
        rows = [[edge["edge"], f"{edge['score']:.4g}"] for edge in summary["top_edges"]]
        yield Table(
            "Top edges", "A score is the change in the metric when that edge is ablated.", ["edge", "score"], rows
        )
    if "runs" in summary:
        yield _runs(summary)


def other_tables(summary: Json) -> Iterator[Table]:
    """What the page adds."""
    if "families" in summary:
        if "claims" in summary:
            yield _subtasks(summary)
        yield _families(summary)
        yield _partitions(summary)
        if summary["differences"]:
            yield differences_table(summary["differences"][0])
    if "verification" in summary:
        yield _verification(summary["verification"])


def _subtasks(summary: Json) -> Table:
    rows = []
    for i, subtask in enumerate(summary["subtasks"]):
        others = [k for j, k in enumerate(summary["similarity"][i]) if j != i and k is not None]
        rows.append(
            [
                subtask["name"],
                f"{subtask['n']:,}",
                figure(subtask["accuracy"], ".0%"),
                figure(subtask["ceiling"]),
                figure(sum(others) / len(others) if others else None),
                str(summary["verdicts"][i].count("different")),
                str(subtask["family"] + 1),
            ]
        )
    caption = "Read a subtask's mean similarity to the others against its ceiling, which is its similarity to itself."
    return Table(
        "Subtasks", caption, ["subtask", "n", "accuracy", "ceiling", "to others", "differs from", "family"], rows
    )


def _families(summary: Json) -> Table:
    rows = [
        [
            str(number),
            "; ".join(family["members"]),
            f"{link['a']} and {link['b']}: {link['similarity']:.2f}" if (link := family["weakest_link"]) else MISSING,
            figure(family["support"], ".0%"),
        ]
        for number, family in enumerate(summary["families"], 1)
    ]
    title = f"Families at α = {summary['analysis']['alpha']:g}"
    caption = "Subtasks joined by a chain of similarities of α or more. Support is the share of resamples that agree."
    return Table(title, caption, ["family", "subtasks", "weakest link", "support"], rows)


def _partitions(summary: Json) -> Table:
    rows = [
        [
            row["by"] or "subtask",
            str(len(row["cells"])),
            with_interval(row["stability"]),
            figure(row["matched"] and row["matched"]["stability"]),
            with_interval(row["definition_4"]),
        ]
        for row in summary["partitions"]
    ]
    caption = "Pooled cells are less noisy, so compare partitions at matched n. Brackets hold 95% intervals."
    return Table("Stability by partition", caption, ["by", "cells", "stability", "at matched n", "Definition 4"], rows)


def differences_table(pair: Json) -> Table:
    rows = [
        [
            kind,
            gap["name"],
            f"{gap['a']:.3f}",
            f"{gap['b']:.3f}",
            f"{gap['difference']:.3f} ± {figure(gap['error'], '.3f')}",
        ]
        for kind in ("edge", "head", "layer")
        for gap in pair[f"{kind}s"][:5]
    ]
    caption = "Scores as shares of each circuit's top edges, with standard errors. The largest gaps are biased upward."
    return Table(
        f"Where {pair['a']} and {pair['b']} differ most",
        caption,
        ["kind", "name", pair["a"], pair["b"], "difference"],
        rows,
    )


def _verification(checks: Sequence[Json]) -> Table:
    rows = [
        [
            check["subtask"] or "all",
            group,
            str(check[group]["edges"]),
            figure(check[group]["spearman"]),
            figure(check[group]["pearson"]),
            figure(check[group]["same_sign"], ".0%"),
        ]
        for check in checks
        for group in ("top", "random")
    ]
    caption = "How well estimated scores agree with exact patching; under a KL metric, by magnitude."
    return Table("Verification", caption, ["subtask", "edges", "count", "Spearman", "Pearson", "same sign"], rows)


def _runs(summary: Json) -> Table:
    rows = [
        [
            run["name"],
            f"{run['n']:g}",
            figure(run["accuracy"], ".0%"),
            figure(run["response_tokens"], ".1f"),
            figure(run["scored_tokens"], ".1f"),
            figure(run["ceiling"]),
            with_interval(run["stability"]),
        ]
        for run in summary["runs"]
    ]
    caption = "More examples, or more scored tokens, average away noise, which alone raises stability."
    return Table(
        "Runs",
        caption,
        ["run", "n", "accuracy", "response tokens", "scored tokens", "ceiling", "stability (95%)"],
        rows,
    )
