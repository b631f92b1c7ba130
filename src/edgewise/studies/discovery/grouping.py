"""From scored rows to groups, and to what is said of each. This runs no model."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgewise.circuits.graph import Graph, Indices
from edgewise.engine.pairs import Pair
from edgewise.report.figures import rounded
from edgewise.stats.accuracy import share_true
from edgewise.stats.groups import (
    Explanation,
    Sample,
    Separation,
    Vectors,
    explanation,
    map_of,
    marking_nodes,
    text_parts,
    typical_examples,
)
from edgewise.store.discovery import ExampleMap, Group, MapPoint
from edgewise.studies.discovery.rows import DistinctRows, group_name
from edgewise.studies.discovery.scoring import ScoredRow

LENGTH, ANSWER, TEXT = "the prompt's length", "the answer's first token", "clustering the text"
LABEL = "the class"
_MOST_POINTS, _MOST_COLOURS, _MOST_COLOURINGS, _SHOWN_CHARACTERS = 3000, 20, 8, 240


@dataclass(frozen=True, eq=False)
class Grouping:
    """Arrays go by the examples that were scored."""

    distinct: DistinctRows
    outcomes: Sequence[ScoredRow]
    """One for each distinct example, even if it was left out."""
    sample: Sample
    totals: Vectors
    groups: Indices
    separations: Sequence[Separation]
    """With one group, that of its best cut in two."""

    @cached_property
    def places(self) -> list[int]:
        """Each scored example's number among the distinct ones."""
        return [place for place, outcome in enumerate(self.outcomes) if outcome.pair]

    @cached_property
    def pairs(self) -> list[Pair]:
        return [outcome.pair for outcome in self.outcomes if outcome.pair]

    @property
    def count(self) -> int:
        return int(self.groups.max())

    @cached_property
    def of_rows(self) -> list[int | None]:
        by_place: dict[int | None, int] = dict(zip(self.places, self.groups.tolist(), strict=True))
        return list(map(by_place.get, self.distinct.places))

    def details(self, graph: Graph) -> Iterator[Group]:
        n_rows = Counter(self.of_rows)
        for number in range(1, self.count + 1):
            members = self.groups == number
            outcomes = [self.outcomes[place] for place in np.array(self.places)[members].tolist()]
            typical = typical_examples(self.sample, members).tolist()
            yield Group(
                number=number,
                name=group_name(number),
                rows=n_rows[number],
                n=int(members.sum()),
                held_out=int((members & self.sample.held_out).sum()),
                accuracy=share_true(each.correct for each in outcomes),
                graded=sum(each.correct is not None for each in outcomes),
                forced_accuracy=share_true(each.prefers_answer for each in outcomes),
                typical=list(map(self._prompt, typical)),
                images=list(filter(None, (self.outcomes[self.places[example]].image for example in typical))) or None,
                nodes=marking_nodes(self.sample, self.totals, graph.sources, members),
            )

    def explanations(self, seed: int) -> list[Explanation]:
        if self.count == 1:
            return []
        prompts = [pair.prompt_tokens[0] for pair in self.pairs]
        answers = [self.outcomes[place].first_token for place in self.places]
        own: dict[str, Sequence[Hashable]] = {LABEL: answers}
        if not self.pairs[0].inputs:
            clusters = list(map(str, text_parts(prompts, self.count, seed)))
            own = {LENGTH: list(map(len, prompts)), ANSWER: answers, TEXT: clusters}
        columns = {name: _numbers_if_all_are(texts) for name, texts in self.columns.items()}
        return [
            explanation(name, values, self.groups, self.sample.held_out, is_column=known is columns)
            for known in (own, columns)
            for name, values in known.items()
        ]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The table's other columns, by the user's names for them. Those with one value say nothing."""
        rows, columns = [self.distinct.rows[place] for place in self.places], {}
        for header, name in self.distinct.prompts.columns.items():
            texts = [str(row.cells.get(header, "")).strip() for row in rows]
            if len(set(texts)) > 1:
                columns[header if name in columns else name] = texts
        return columns

    def map(self, seed: int) -> ExampleMap:
        """A large sample would make the page slow, so some of its examples stand for it."""
        shown = np.sort(np.random.default_rng(seed).permutation(len(self.groups))[:_MOST_POINTS])
        method, positions = map_of(self.sample.sketches[shown], self.count, seed)
        columns = [name for name, texts in self.columns.items() if len(set(texts)) <= _MOST_COLOURS][:_MOST_COLOURINGS]
        points = [
            MapPoint(
                row=self.distinct.firsts[self.places[example]] + 1,
                group=int(self.groups[example]),
                x=rounded(x) or 0,
                y=rounded(y) or 0,
                prompt=self._prompt(example),
                answer=_end_of(self.outcomes[self.places[example]].answer),
                correct=self.outcomes[self.places[example]].correct,
                held_out=bool(self.sample.held_out[example]),
                values=[_end_of(self.columns[name][example]) for name in columns],
                image=self.outcomes[self.places[example]].image,
            )
            for example, (x, y) in zip(shown.tolist(), positions, strict=True)
        ]
        return ExampleMap(method=method, columns=columns, points=points)

    def _prompt(self, example: int) -> str:
        return _end_of(self.distinct.rows[self.places[example]].example.clean)


def _end_of(text: str) -> str:
    """A prompt's question comes last."""
    return text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]


def _numbers_if_all_are(texts: Sequence[str]) -> Sequence[Hashable]:
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return texts
    return numbers if all(math.isfinite(number) and abs(number) < 1e100 for number in numbers) else texts
