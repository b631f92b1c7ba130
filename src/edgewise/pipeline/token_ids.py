"""Answers that are token ids: what they decode to, and whether they can have come from this model's tokenizer.

Another tokenizer's ids decode to arbitrary tokens. A model that reads the prompts well finds most such tokens less
likely than a blind guess, which it seldom does of a real answer, even in a task that it fails. A model that cannot
read the prompts cannot judge, and then only the text does: arbitrary tokens are often pieces of words.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.decoder.generation import log_probabilities
from edgewise.models.loading.language_model import Model
from edgewise.store.examples import SubtaskExamples
from edgewise.tasks.examples import Example, TokenId
from edgewise.tasks.files.cells import starts_a_word
from edgewise.workers.scorer import Scorer

_ROWS = 32
_SHOWN = 6
_READS_WELL = 2.0
"""Nats above a blind guess, for each token of the prompts. GPT-2 gives 4 to 7, and random weights under 0."""
_MEND = "use the model that the ids were made for, or give the answers as text."


def examples_with_ids(subtasks: Iterable[SubtaskExamples]) -> list[Example]:
    return [each for drawn in subtasks for each in drawn.examples.values() if isinstance(each.answer, TokenId)]


def check_token_ids(scorer: Scorer, examples: Sequence[Example], judge: bool = True) -> list[str]:
    """Refuses ids that cannot be these prompts' answers. Otherwise gives a notice of their text, if there are any."""
    rows = [(each.clean, each.answer.number) for each in examples if isinstance(each.answer, TokenId)]
    if not rows or isinstance(model := scorer.model, Classifier):
        return []
    answers = (answer for each in examples for answer in (each.answer, each.wrong_answer))
    ids = list(dict.fromkeys(answer.number for answer in answers if isinstance(answer, TokenId)))
    if unknown := [number for number in ids if model.tokenizer.inner.convert_ids_to_tokens(number) is None]:
        raise EdgewiseError(f"The token id {unknown[0]} stands for no text in this model's tokenizer, so {_MEND}")
    texts = ", ".join(f"{number} as {model.tokenizer.spelling(number)!r}" for number in ids[:_SHOWN])
    reading = f"The answers are token ids. This model reads {texts}{', and so on' * (len(ids) > _SHOWN)}."
    sample = rows if len(rows) <= _ROWS else [rows[i * len(rows) // _ROWS] for i in range(_ROWS)]
    if judge and (fault := next(_faults(model, sample), None)):
        raise EdgewiseError(f"{reading} {fault} They seem to come from another tokenizer, so {_MEND}")
    return [reading]


def _faults(model: Model, rows: Sequence[tuple[str, int]]) -> Iterator[str]:
    tokenizer, blind = model.tokenizer, -math.log(model.tokenizer.vocab)
    read = [log_probabilities(model.transformer, (*tokenizer.encode(prompt), answer)) for prompt, answer in rows]
    of_prompts = [value for values in read for value in values[:-1]]
    if of_prompts and fmean(of_prompts) > blind + _READS_WELL:
        odd = [row for row, values in zip(rows, read, strict=True) if values[-1] < blind]
        fault, too_many = "the model finds the answer less likely than a blind guess", len(rows) / 3
    else:
        odd = [row for row in rows if " " in row[0] and starts_a_word(row[0], tokenizer.spelling(row[1]))]
        fault, too_many = "the answer runs into the prompt's last word", len(rows) / 2
    if len(odd) >= too_many:
        prompt, answer = odd[0]
        example = prompt[-40:] + tokenizer.spelling(answer)
        yield f"In {len(odd)} of the {len(rows)} rows that were tried, {fault}, as in {example!r}."
