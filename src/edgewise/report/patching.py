"""Activation patching: the maps of the residual stream and of the heads, and the heads of most effect."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from edgewise.methods.patching_result import PatchingResult, Recovery
from edgewise.report.figures import (
    Figure,
    Row,
    Table,
    format_number,
    rounded,
)
from edgewise.report.style import Categories, Grid, panelled, tooltip

if TYPE_CHECKING:
    pass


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
    caption = (
        "The corrupted prompt is run with the clean run's residual stream patched in at one place. Recovery is how far "
        "that moves the metric from its corrupted value (0%) to its clean one (100%)."
    )
    yield Figure("patched-stream", "Patching the residual stream", caption, chart, {"stream": stream})

    heads = patched_heads(patching)
    numbers = Categories("head", "head", sorted({cell["head"] for cell in heads}))
    details = tooltip("node", "place", recovery=".3f", error=".3f")
    base = Grid(numbers, Categories("layer", "layer", layers), details, 270).heat_map("recovery", ".0%", signed=True)
    maps = [base.transform_filter(place=place).properties(title=f"at the {place}") for place in patching.heads]
    caption = (
        "The same for one head's output, patched at the swap, where the two prompts differ, or where the answer is "
        "predicted. Head 0 of layer 1 is called a1.h0."
    )
    yield Figure("patched-heads", "Patching heads", caption, panelled(*maps, columns=2), {"heads": heads})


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
