"""`run.example_scores()`: a table of single examples, by nodes or by chosen edges.

A run keeps each example's score for every node. Whatever else is asked for is scored again, from the run's own pairs
and with its own probes, so the figures are those that went into its circuit.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.circuits.hard import HardCircuit
from edgewise.circuits.soft import ExampleScores
from edgewise.errors import EdgewiseError
from edgewise.options.commands import ExampleScoresOptions
from edgewise.options.groups import HardwareOptions
from edgewise.pipeline.reloading import reload_scorer
from edgewise.progress import ProgressCallback, ProgressDisplay, progress_share
from edgewise.store.folder import Folder
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.summaries import RunSummary

if TYPE_CHECKING:
    import pandas as pd

    from edgewise.workers.scorer import Scorer


@dataclass(frozen=True, eq=False)
class ExampleSource:
    """A finished run, as far as its examples' scores need it."""

    summary: RunSummary
    scores: RunScores
    path: Path | None
    python_objects: Mapping[str, Any]

    def table(self, options: ExampleScoresOptions) -> "pd.DataFrame":
        import pandas as pd

        chosen, results = self._edge_names(options.edges), self.scores.scored(options.subtask)
        own_edges = self.summary.arguments.edges
        is_kept = not chosen or set(chosen) <= set(own_edges)
        columns = (own_edges or self.summary.graph.sources) if is_kept else chosen

        found = {result: self.kept(result) for result in results}
        is_usable = is_kept and not self.scores.lacks_node_scores
        if missing := [result for result in results if not (is_usable and _is_whole(found[result], result))]:
            self.scores.require_sound(options.subtask)
            scorer = self._load(options.objects(self.python_objects), options.hardware, is_kept)
            with ProgressDisplay(options.progress).bar("Scoring the examples again") as on_progress:
                for result in missing:
                    step = progress_share(on_progress, 1 / len(missing))
                    found[result] = _scored_again(scorer, result, own_edges if is_kept else chosen, found[result], step)

        rows = [(result, kept) for result, kept in found.items() if kept]
        about = pd.DataFrame([row for result, kept in rows for row in self._descriptions(result, kept)])
        values = pd.DataFrame(np.concatenate([kept.totals for _, kept in rows]), columns=list(columns))
        return pd.concat([about.astype({"correct": "boolean"}), values[chosen] if chosen else values], axis=1)

    def kept(self, result: SubtaskResult) -> ExampleScores | None:
        parts = list(result.kept_examples(Folder(self.path) if self.path else None))
        return ExampleScores.joined(parts) if parts else None

    def _edge_names(self, edges: object) -> list[str]:
        if edges is None:
            return []
        edges = edges.edges if isinstance(edges, HardCircuit) else [edges] if isinstance(edges, str) else edges
        if not isinstance(edges, Iterable) or not (names := list(dict.fromkeys(map(str, edges)))):
            raise EdgewiseError(
                f"edges is a HardCircuit, or the names of one or more edges, not {edges!r}. For a table by nodes, "
                "leave it out."
            )
        self.summary.graph.edge_numbers(names)  # refuses an edge that the model lacks
        return names

    def _load(self, objects: Mapping[str, Any], hardware: HardwareOptions, was_expected: bool) -> "Scorer":
        why = (
            "Some of this run's examples have no scores of their own, because an earlier version of edgewise stored "
            "them or their files are damaged."
            if was_expected
            else "A run keeps only the nodes' scores for each example."
        )
        if objects.get("model") is None and self.summary.model.source is None:
            raise EdgewiseError(f"{why} They must be scored again, and its model was one in memory. Give `model=`.")
        try:
            return reload_scorer(self.summary, self.scores, objects, hardware)
        except EdgewiseError as error:
            raise EdgewiseError(f"{why} They must be scored again, which needs the model. {error}") from None

    def _descriptions(self, result: SubtaskResult, kept: ExampleScores) -> list[dict[str, Any]]:
        responses = result.record.responses
        by_filter = {"correct": True, "wrong": False}.get(dict(self.summary.arguments).get("examples", "all"))
        return [
            {
                "subtask": result.name,
                "example": index,
                "prompt": prompt,
                "answer": answer,
                "correct": responses[index].correct if index < len(responses) else by_filter,
            }
            for index, (prompt, answer) in zip(kept.indices.tolist(), kept.texts, strict=True)
        ]


def _is_whole(kept: ExampleScores | None, result: SubtaskResult) -> bool:
    return kept is not None and len(kept.indices) == result.blocks.n


def _scored_again(
    scorer: "Scorer",
    result: SubtaskResult,
    edges: Sequence[str],
    kept: ExampleScores | None,
    on_progress: ProgressCallback,
) -> ExampleScores:
    """A text that the run did not keep is that of the response, or else is read back from the tokens."""
    from edgewise.methods.scoring import score_examples

    pairs = result.record.pairs
    score = partial(score_examples, options=scorer.options, edges=edges)
    scored = scorer.measure(pairs, lambda each, step: score(each, on_progress=step), on_progress)
    texts: dict[int, Sequence[str]] = {i: (each.prompt, each.answer) for i, each in enumerate(result.record.responses)}
    texts |= zip(kept.indices.tolist(), kept.texts, strict=True) if kept else ()
    for pair in pairs:
        if pair.index not in texts:
            shown = scorer.engine.texts_of(pair)
            texts[pair.index] = shown.prompt, shown.label
    return replace(scored, texts=[texts[index] for index in scored.indices.tolist()])
