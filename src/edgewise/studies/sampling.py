"""From a subtask to token pairs: drawing examples, asking the model where the pairs need it, and pairing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from edgewise.errors import EdgewiseError
from edgewise.patching.experiment import Advance, unobserved
from edgewise.patching.pairs import Dropped, Pair, clean_to_clean, nearest_in_length, noisy_to_clean
from edgewise.patching.responses import Response, along_samples, respond
from edgewise.runs.folder import digest
from edgewise.studies.setup import Setup
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import CONCLUDE
from edgewise.tasks.task import Subtask, Task

LONG_RESPONSE = 128
REASONED_PARTNERS = 3
"""Under chain of thought a partner's length is known only once it has reasoned, so few are tried."""


class Sample:
    """Some of a subtask's examples. Making one runs no model, and finds what is wrong with the text."""

    def __init__(self, setup: Setup, task: Task, subtask: Subtask, indices: range) -> None:
        self.setup, self.task, self.subtask, self.indices = setup, task, subtask, indices
        self.blocks = task.blocks_for(subtask, setup.scoring.blocks, setup.scoring.is_own_response)
        self._responses: dict[Example, Response] = {}
        self.examples: dict[int, Example] = {}
        self._pairs: dict[int, Pair | Dropped] = {}
        for index in indices:
            with self._naming(index):
                if self._uses_responses:
                    self.examples[index] = self._first(index)
                    setup.model.transformer.require_room(len(setup.model.tokenizer.prompt(self.examples[index].clean)))
                else:
                    self.examples[index], self._pairs[index] = self._pair(index, self._candidates(index))

    def fingerprint(self) -> str:
        """What tells this sample from any other: its text, its tokens, and how responses to it are read."""
        subtask, examples = self.subtask, list(self.examples.values())
        tokens = self.setup.model.tokenizer.prompt(examples[0].clean)
        listed = None if callable(subtask.source) else subtask.source  # accuracy and partners read all of it
        return digest(repr([subtask, listed, self.task.prompting, examples, tokens]))

    def answers(self, indices: range, advance: Advance = unobserved) -> list[tuple[Example, Response]]:
        """The model's responses to these examples, which may lie past the sample's own."""
        examples = [self.examples.get(index) or self._first(index) for index in indices]
        return list(zip(examples, self._respond(examples, advance), strict=True))

    def pairs(self) -> tuple[list[Pair], Counter[str]]:
        """The pairs to score, and how many examples were left out for each reason."""
        scoring, made, left_out = self.setup.scoring, self._pairs, Counter[str]()
        kept = list(self.indices)
        if scoring.examples != "all":
            answers = zip(self.indices, self.answers(self.indices), strict=True)
            kept = [i for i, (_, response) in answers if response.grade.correct == (scoring.examples == "correct")]
            left_out["filtered"] = len(self.indices) - len(kept)
        if self._uses_responses:
            made = self._own_responses(kept) if scoring.is_own_response else self._reasoned(kept)
        left_out.update(reason for i in kept if isinstance(reason := made[i], str))
        pairs = [pair for i in kept if isinstance(pair := made[i], Pair)]
        if scoring.metric == "joint-kl":
            seed = f"{scoring.seed}/{self.subtask.name}"
            pairs = along_samples(self.setup.model.transformer, pairs, scoring.samples, seed, self.setup.budget)
        return pairs, +left_out

    @property
    def _uses_responses(self) -> bool:
        return self.setup.scoring.is_own_response or self.task.prompting.reasons

    def _candidates(self, index: int) -> Iterator[Example]:
        scoring = self.setup.scoring
        examples = self.task.candidates(
            self.subtask, index, seed=scoring.seed, blocks=self.blocks, lone=scoring.is_own_response
        )
        return map(self._in_chat, examples) if scoring.chat else examples

    def _first(self, index: int) -> Example:
        return next(self._candidates(index))

    def _in_chat(self, example: Example) -> Example:
        chat = self.setup.model.tokenizer.chat
        example = replace(example, clean=chat(example.clean), corrupted=chat(str(example.corrupted)))
        if self.task.prompting.reasons:
            return example

        def opening(answer: str) -> str:  # it now opens the assistant's turn
            return self.setup.model.tokenizer.reply_gap + answer.lstrip(" ")

        return replace(
            example,
            answer=opening(example.answer),
            wrong_answer=example.wrong_answer and opening(example.wrong_answer),
            accepted=tuple(map(opening, example.accepted)),
            rejected=tuple(map(opening, example.rejected)),
        )

    def _pair(self, index: int, candidates: Iterable[Example]) -> tuple[Example, Pair | Dropped]:
        scoring, tokenizer = self.setup.scoring, self.setup.model.tokenizer
        example = nearest_in_length(candidates, tokenizer, scoring.metric_name)
        pair = noisy_to_clean(index, example, tokenizer, scoring.metric_name, scoring.unequal)
        if isinstance(pair, Pair):
            self.setup.model.transformer.require_room(len(pair.clean))
        return example, pair

    def _own_responses(self, indices: Sequence[int]) -> dict[int, Pair | Dropped]:
        responses = self._respond([self.examples[index] for index in indices])
        return {
            index: clean_to_clean(index, response.prompt, response.tokens, self.setup.model.tokenizer)
            for index, response in zip(indices, responses, strict=True)
        }

    def _reasoned(self, indices: Sequence[int]) -> dict[int, Pair | Dropped]:
        """Noisy-to-clean on the final answer: each prompt goes on with the model's own reasoning about it."""
        tried = {index: list(islice(self._candidates(index), REASONED_PARTNERS)) for index in indices}
        asked = [e for each in tried.values() for example in each for e in (example, _partner(example))]
        texts = {e.clean: _with_reasoning(e, r) for e, r in zip(asked, self._respond(asked), strict=True)}
        pairs = {}
        for index, examples in tried.items():
            with self._naming(index):
                reasoned = (replace(e, clean=texts[e.clean], corrupted=texts[str(e.corrupted)]) for e in examples)
                pairs[index] = self._pair(index, reasoned)[1]
        return pairs

    def _respond(self, examples: Sequence[Example], advance: Advance = unobserved) -> list[Response]:
        scoring, model = self.setup.scoring, self.setup.model
        keys = [Example(e.clean, e.answer, accepted=e.accepted) for e in examples]
        new = [key for key in dict.fromkeys(keys) if key not in self._responses]
        limit = scoring.max_new_tokens or (LONG_RESPONSE if self._uses_responses or scoring.chat else None)
        responses = respond(model, new, self.task.prompting, scoring.chat, limit, self.setup.budget, advance)
        self._responses.update(zip(new, responses, strict=True))
        return [self._responses[key] for key in keys]

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except EdgewiseError as error:
            raise EdgewiseError(f"Example {index + 1} of subtask {self.subtask.name!r}: {error}") from None


def _partner(example: Example) -> Example:
    return Example(str(example.corrupted), example.wrong_answer or example.answer)


def _with_reasoning(example: Example, response: Response) -> str:
    """The prompt and the response up to its answer. A response that gives none is asked for one."""
    if response.grade.start is None:
        return f"{example.clean}{response.text.rstrip()} {CONCLUDE}"
    return example.clean + response.text[: response.grade.start].rstrip(" ")
