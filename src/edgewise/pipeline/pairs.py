"""From examples to the token pairs that are scored, asking the model wherever a pair depends on its response.

An example that has no answer is scored along the model's own. Its partner is one that the model answers otherwise, as
it would be if the rows had answers. Against blanks, or a prompt with the same answer, an ablated edge carries no rival
answer, and knockouts tell little.

The pairs of the floor are made here too. They come from ordinary text, and from no task.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from edgewise.engine.pairs import UNKNOWN_CLASS, Dropped, Pair, clean_to_clean, with_reply
from edgewise.engine.protocol import FLOOR_BLOCKS, FLOOR_PAIRS, Response
from edgewise.engine.responses import LONG_RESPONSE, along_samples
from edgewise.models.devices import within_memory
from edgewise.models.tokenizer import Tokens
from edgewise.options.groups import ScoringOptions
from edgewise.pipeline.examples import SubtaskExamples, naming_example
from edgewise.progress import ProgressCallback, ignore_progress
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import CONCLUDE, Prompting, as_plain_text
from edgewise.tasks.task import Task
from edgewise.workers.scorer import Scorer

_SMALL_FLOOR = 4  # pairs, for a run of fewer than twice as many examples


class _Question(NamedTuple):
    example: Example
    may_cut: bool
    """Whether only the response's grade is wanted."""


class ResponseCache:
    """The model's responses to a subtask's examples. Accuracy and pairs share them, so each is generated once."""

    def __init__(self, scorer: Scorer, drawn: SubtaskExamples, shared: dict[_Question, Response] | None = None) -> None:
        self._scorer, self._drawn, self._responses = scorer, drawn, {} if shared is None else shared
        self._limit = response_limit(scorer.options, drawn.prompting)

    def at(self, indices: Sequence[int]) -> list[Response]:
        return self.to([(index, self._drawn.examples[index]) for index in indices])

    def to(self, asked: Sequence[tuple[int, Example]]) -> list[Response]:
        """Each example comes with its index, which an error would name it by."""
        questions = self.questions(asked)
        self.ask(dict(questions))
        return [self._responses[question] for question, _ in questions]

    def questions(self, asked: Sequence[tuple[int, Example]]) -> list[tuple[_Question, str]]:
        """Each with its name. No response is cut short if it has a limit of its own, since it is then scored or was
        asked for; nor where grades choose the examples, since the page may then show any."""
        drawn, cuts = self._drawn, self._limit is None and self._scorer.options.examples == "all"
        return [
            (
                _Question(drawn.question_of(each), cuts and each.has_answer and i >= drawn.n_whole),
                drawn.places.get(i) or f"The response to example {i + 1} of subtask {drawn.name!r}",
            )
            for i, each in asked
        ]

    def ask(self, questions: Mapping[_Question, str], on_progress: ProgressCallback = ignore_progress) -> None:
        """Generate the responses that are missing."""
        scorer, prompting = self._scorer, self._drawn.prompting
        new = [each for each in questions if each not in self._responses]

        def answer(asked: Sequence[_Question], on_progress: ProgressCallback) -> list[Response]:
            some, may_cut = [each.example for each in asked], [each.may_cut for each in asked]
            replies = scorer.engine.respond(some, prompting, self._limit, scorer.batch_tokens, on_progress, may_cut)
            if prompting.forced or all(each.wrong_answer is None for each in some):
                return replies
            compared = zip(replies, scorer.engine.prefers_answers(some, scorer.batch_tokens), strict=True)
            return [replace(reply, prefers_answer=prefers) for reply, prefers in compared]

        def length(question: _Question) -> int:
            return len(question.example.clean)

        responses = within_memory(scorer, answer, new, length, questions.__getitem__, on_progress)
        self._responses.update(zip(new, responses, strict=True))


def respond_together(
    scorer: Scorer, pieces: Sequence[SubtaskExamples], on_progress: ProgressCallback
) -> list[ResponseCache]:
    """A cache for each piece of one task, with the responses that it grades. Those are generated in common batches."""
    responses: dict[_Question, Response] = {}
    caches, questions = [ResponseCache(scorer, drawn, responses) for drawn in pieces], dict[_Question, str]()
    for cache, drawn in zip(caches, pieces, strict=True):
        questions.update(cache.questions([(index, drawn.examples[index]) for index in drawn.to_grade]))
    caches[0].ask(questions, on_progress)
    return caches


def make_pairs(
    scorer: Scorer, drawn: SubtaskExamples, responses: ResponseCache | None = None
) -> tuple[list[Pair], Counter[str]]:
    """The pairs to score, and how many examples were left out for each reason."""
    if not drawn.examples:
        return drawn.known_pairs(), Counter()
    options, responses = scorer.options, responses or ResponseCache(scorer, drawn)
    kept = list(drawn.to_score)
    if options.examples != "all":
        answered = zip(kept, responses.at(kept), strict=True)
        kept = [index for index, response in answered if response.grade.correct == (options.examples == "correct")]

    made = drawn.pairs
    if options.is_own_response:
        answered = zip(kept, responses.at(kept), strict=True)
        made = {i: clean_to_clean(i, own.prompt, own.tokens, scorer.model.tokenizer) for i, own in answered}
    elif drawn.prompting.reasons:
        made = _reasoned_pairs(scorer, drawn, kept, responses)
    else:
        made = {**made, **_with_other_answers(scorer, drawn, kept, responses)}
        made |= _along_own_answers(drawn, {index: made[index] for index in kept}, responses)

    pairs, left_out = [], Counter(filtered=len(drawn.to_score) - len(kept))
    for index in kept:
        if isinstance(pair := made[index], Pair):
            pairs.append(drawn.placed(pair))
        else:
            left_out[pair] += 1
    return _with_samples(scorer, drawn.name, pairs) if options.metric == "joint-kl" else pairs, +left_out


def partners_by_response(
    scorer: Scorer, drawn: SubtaskExamples, indices: Sequence[int], responses: ResponseCache | None = None
) -> dict[int, list[Example]]:
    """For each example that has `partners`, those that it may take: the ones with another answer, if it has any."""
    cache = responses or ResponseCache(scorer, drawn)

    def differing(candidates: Mapping[int, list[Example]]) -> dict[int, list[Example]]:
        asked = [(i, text) for i, own in candidates.items() for each in own for text in (each.clean, each.corrupted)]
        answers = _own_answers([(i, str(text)) for i, text in asked], cache)
        return {i: [e for e in own if answers[e.clean] != answers[str(e.corrupted)]] for i, own in candidates.items()}

    # The partner that lines up best nearly always does, so the others are asked about only where it does not.
    found = differing({i: [drawn.examples[i]] for i in indices if i in drawn.partners})
    found |= differing({i: drawn.partners[i] for i, own in found.items() if not own})
    return {i: own or [drawn.examples[i]] for i, own in found.items()}


def _own_answers(prompts: Sequence[tuple[int, str]], responses: ResponseCache) -> dict[str, Tokens]:
    answered = zip(prompts, responses.to([(index, Example(prompt)) for index, prompt in prompts]), strict=True)
    return {prompt: response.tokens for (_, prompt), response in answered}


def _with_other_answers(
    scorer: Scorer, drawn: SubtaskExamples, indices: Sequence[int], responses: ResponseCache
) -> dict[int, Pair | Dropped]:
    """An unanswered example's wrong answer is what the model replies to its partner."""
    pairs: dict[int, Pair | Dropped] = {}
    for index, candidates in partners_by_response(scorer, drawn, indices, responses).items():
        with naming_example(drawn, index):
            example, pair = scorer.engine.pair(index, candidates)
        if isinstance(pair, Pair) and not example.has_answer and UNKNOWN_CLASS not in pair.answer:
            (rival,) = _own_answers([(index, str(example.corrupted))], responses).values()
            pair = replace(pair, wrong=rival)
        pairs[index] = pair
    return pairs


def _along_own_answers(
    drawn: SubtaskExamples, made: Mapping[int, Pair | Dropped], responses: ResponseCache
) -> dict[int, Pair]:
    """The pairs of the examples that have no answer. A classifier reads no answer, so its pairs stay as they are."""
    unanswered = (pair for index, pair in made.items() if not drawn.examples[index].has_answer)
    pairs = {pair.index: pair for pair in unanswered if isinstance(pair, Pair) and UNKNOWN_CLASS not in pair.answer}
    answered = zip(pairs.items(), responses.at(list(pairs)), strict=True)
    return {i: replace(with_reply(pair, own.tokens), is_own_answer=True) for (i, pair), own in answered}


def _with_samples(scorer: Scorer, subtask: str, pairs: Sequence[Pair]) -> list[Pair]:
    model, samples, seed = scorer.model.transformer, scorer.options.samples, f"{scorer.options.seed}/{subtask}"
    return scorer.within_memory(pairs, lambda some, _: along_samples(model, some, samples, seed, scorer.batch_tokens))


def _reasoned_pairs(
    scorer: Scorer, drawn: SubtaskExamples, indices: Sequence[int], responses: ResponseCache
) -> dict[int, Pair | Dropped]:
    """Noisy-to-clean on the final answer: each prompt goes on with the model's own reasoning about it."""
    asked = []
    for index in indices:
        for example in drawn.partners[index]:
            asked += [
                (index, example),
                (index, Example(str(example.corrupted), example.wrong_answer or example.answer)),
            ]
    answered = zip(asked, responses.to(asked), strict=True)
    texts = {example.clean: _with_reasoning(example.clean, response) for (_, example), response in answered}
    pairs = {}
    for index in indices:
        with naming_example(drawn, index):
            tried = (replace(e, clean=texts[e.clean], corrupted=texts[str(e.corrupted)]) for e in drawn.partners[index])
            pairs[index] = scorer.engine.pair(index, tried)[1]
    return pairs


def _with_reasoning(prompt: str, response: Response) -> str:
    """The prompt and the response up to its answer. A response that gives no answer is asked for one."""
    if response.grade.start is None:
        return f"{prompt}{response.text.rstrip()} {CONCLUDE}"
    return prompt + response.text[: response.grade.start].rstrip(" ")


def plain_accuracies(
    scorer: Scorer, task: Task, counts: Mapping[str, int], blocks: Mapping[str, int]
) -> list[float] | None:
    """Each subtask's accuracy with no chat template around its prompts. None if they were written with one."""
    plain, accuracies = scorer.with_options(chat=False), []
    for subtask in task.subtasks:
        indices = range(counts[subtask.name])
        draw = partial(task.candidates, subtask, seed=scorer.options.seed, blocks=blocks[subtask.name], lone=True)
        examples = {index: as_plain_text(scorer.engine.choose(draw(index))) for index in indices}
        if any(scorer.model.tokenizer.template.is_applied_to(each.clean) for each in examples.values()):
            return None
        drawn = SubtaskExamples(subtask.name, task.prompting, 1, (), indices, examples, {}, {}, {}, "", 0.0)
        responses = ResponseCache(plain, drawn).at([index for index in indices if examples[index].has_answer])
        accuracies.append(fmean(response.grade.correct for response in responses))
    return accuracies


def draw_floor(
    scorer: Scorer, lines: Sequence[str], blanked: Pair | None = None, n_examples: int = FLOOR_PAIRS
) -> SubtaskExamples:
    """The floor's pairs, as a subtask that is named after what it is made of.

    Its scores are Fisher's whatever the method, since it has no answers. Under joint-kl, the text itself stands for a
    sampled continuation. A run of very few examples gets a small floor: the whole one would take most of its time, and
    the intervals of `shared` would be hardly narrower, since the run's own noise sets them.
    """
    options, (name, pairs) = scorer.options, scorer.engine.floor_pairs(lines, blanked)
    pairs = pairs[:_SMALL_FLOOR] if n_examples < 2 * _SMALL_FLOOR else pairs
    fisher = {} if options.has_floor else {"method": "fisher", "metric": "kl", "steps": ScoringOptions().steps}
    drawn = SubtaskExamples.of_pairs(name, pairs, FLOOR_BLOCKS, samples=1, neurons=False, **fisher)
    return replace(drawn, keeps_every_edge=False)


def response_limit(options: ScoringOptions, prompting: Prompting) -> int | None:
    """The most tokens in a response, or None if it only needs room for the answer."""
    is_long = options.is_own_response or prompting.reasons
    return options.max_new_tokens or (LONG_RESPONSE if is_long else None)
