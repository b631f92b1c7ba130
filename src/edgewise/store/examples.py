"""A subtask's examples, and the digests by which the store recognises them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from edgewise.engine.pairs import Dropped, Pair, RowPlace
from edgewise.records import digest
from edgewise.store.scores import SubtaskRecord
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Prompting


@dataclass(frozen=True, eq=False)
class SubtaskExamples:
    """All that scoring some examples of one subtask needs, except the model. Mappings are by the example's index."""

    name: str
    prompting: Prompting
    n_blocks: int
    to_score: Sequence[int]
    to_grade: range
    """The examples that accuracy is measured on."""
    examples: Mapping[int, Example]
    pairs: Mapping[int, Pair | Dropped]
    """Empty if the pairs will be made of the model's responses."""
    partners: Mapping[int, list[Example]]
    """Under chain of thought, the example with each of the corrupted prompts that will be tried."""
    rows: Mapping[int, RowPlace]
    """Empty for the draws of a function."""
    tokenizer_digest: str
    seconds: float
    completed: frozenset[int] = frozenset()
    """The examples whose response starts by completing the prompt's last token, which their answers merge with."""
    compares_answers: bool = False
    """Whether grading sets each answer against the wrong one: beside the model's own reply, or as a forced class."""
    weight: float = 1.0
    labels: Mapping[str, object] = field(default_factory=dict)
    places: Mapping[int, str] = field(default_factory=dict)
    """Where each example stands in the user's file, if errors are to name it by that."""
    changed_options: Mapping[str, Any] = field(default_factory=dict)
    """The scoring options in which these examples differ from the run, as those of the floor do."""
    needs_sketches: bool = False
    """Whether each example's sketch is kept under any method, and not only under Fisher's."""
    keeps_prefixes: bool = True
    """Whether scoring reuses what grading has run of the prompts. That changes the scores' rounding."""

    @staticmethod
    def of_pairs(name: str, pairs: Sequence[Pair], n_blocks: int = 1, **changed_options: Any) -> "SubtaskExamples":
        """Pairs that are made already, and are scored as they are. They have no text, and so none is graded."""
        made = {pair.index: pair for pair in pairs}
        rows = {pair.index: RowPlace(pair.cluster, pair.prompts) for pair in pairs if pair.is_row}
        drawn = SubtaskExamples(name, Prompting(), n_blocks, list(made), range(0), {}, made, {}, rows, "", 0.0)
        return replace(drawn, changed_options=changed_options, keeps_prefixes=False)

    def subset(self, to_score: Sequence[int], to_grade: range = range(0)) -> "SubtaskExamples":
        return replace(
            self,
            to_score=to_score,
            to_grade=to_grade,
            examples={i: self.examples[i] for i in (*to_score, *to_grade) if i in self.examples},
            pairs={i: self.pairs[i] for i in to_score if i in self.pairs},
            partners={i: self.partners[i] for i in to_score if i in self.partners},
            rows={i: self.rows[i] for i in to_score if i in self.rows},
            places={i: self.places[i] for i in (*to_score, *to_grade) if i in self.places},
        )

    def place_of(self, index: int) -> str:
        return self.places.get(index) or f"Example {index + 1} of subtask {self.name!r}"

    def placed(self, pair: Pair) -> Pair:
        """The pair of one of these examples, with its subtask, block, cluster and prompts."""
        return pair.placed(self.name, self.n_blocks, self.rows.get(pair.index))

    def known_pairs(self) -> list[Pair]:
        return [self.placed(pair) for pair in self.pairs.values() if isinstance(pair, Pair)]

    def usable(self) -> Sequence[int]:
        """The examples to score, except those that are already known to give no pair."""
        return [i for i, pair in self.pairs.items() if isinstance(pair, Pair)] if self.pairs else self.to_score

    def n_filled_blocks(self) -> int:
        return len({self.cluster_of(index) % self.n_blocks for index in self.usable()})

    def cluster_of(self, index: int) -> int:
        """Examples are independent of each other only if this differs."""
        return self.rows[index].cluster if index in self.rows else index

    def growing(self) -> dict[str, int | Sequence[str]]:
        """This subtask's part of a run's key."""
        return {
            f"the subtask {self.name!r}": 1,
            f"n for {self.name!r}": len(self.to_score),
            f"accuracy_n for {self.name!r}": len(self.to_grade),
            f"the pairs or blocks of {self.name!r}": self._example_digests,
        }

    def pairs_digest(self, n: int | None = None) -> str:
        """A digest of all that the scores of the first `n` examples depend on, or those of all of them.

        That includes which rows share a prompt, which a later row can change.
        """
        return digest([self._example_digests[:n], list(map(self.cluster_of, self.to_score[:n]))])

    def questions_digest(self, n: int) -> str:
        """A digest of all that the first `n` responses depend on."""
        return digest([self.prompting, self.tokenizer_digest, [self.question_of(self.examples[i]) for i in range(n)]])

    def gave(self, record: SubtaskRecord) -> bool:
        """Whether these are the examples that a stored result was made of."""

        def is_ours(stored: Pair) -> bool:
            if self.pairs:
                return (
                    isinstance(own := self.pairs.get(stored.index), Pair) and own.prompt_tokens == stored.prompt_tokens
                )
            return stored.prompts == self.placed(stored).prompts

        answered = zip((self.examples[index] for index in self.to_score), record.responses, strict=False)
        is_asked_alike = all((own.clean, own.answer) == (stored.prompt, stored.answer) for own, stored in answered)
        return is_asked_alike and all(map(is_ours, record.pairs))

    def question_of(self, example: Example) -> Example:
        """The part of an example that its response and its grade depend on."""
        rival = example.wrong_answer if self.prompting.forced or self.compares_answers else None
        return Example(example.clean, example.answer, wrong_answer=rival, accepted=example.accepted)

    @cached_property
    def _example_digests(self) -> list[str]:
        about = digest([self.name, self.prompting, self.tokenizer_digest, dict(self.changed_options)])
        return [
            digest(
                [
                    about,
                    self.examples.get(i),
                    self.pairs.get(i),
                    self.partners.get(i),
                    i in self.completed,
                    i % self.n_blocks,
                ]
            )
            for i in self.to_score
        ]
