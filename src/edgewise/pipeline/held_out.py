"""Held-out examples: those that a run's scores have not seen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.options.groups import METRICS
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.pairs import make_pairs
from edgewise.store.examples import SubtaskExamples
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.tasks.examples import corrupted_of, question_of
from edgewise.tasks.pairing import Rows
from edgewise.tasks.prompting import apply_template
from edgewise.tasks.task import Subtask, Task, first_draw, rows_of
from edgewise.text import listed
from edgewise.workers.scorer import Scorer

_DRAWS_PER_FRESH = 10  # how far a function's draws are searched for problems that were not scored


@dataclass(frozen=True)
class FreshExamples:
    subtasks: dict[str, SubtaskExamples]
    """Without those that have too few fresh examples, which the notices name."""
    notices: list[str]


def draw_fresh(
    scorer: Scorer, task: Task, n_scored: Mapping[str, int], count: int | None = None, scored_by: Scorer | None = None
) -> FreshExamples:
    """For each named subtask, `count` examples, or as many again as were scored; or as many as are left.

    A row of a list is not fresh if it shares a prompt with a scored row of any of these subtasks, or if one borrowed
    it as its corrupted prompt. Fresh rows borrow their own corrupted prompts from each other.
    A function's draw is not fresh if it is a scored problem, whatever its shots and its partner.
    `scored_by` drew the scored rows, if that was under another metric than the one of `scorer`.
    """
    subtasks, own = {subtask.name: subtask for subtask in task.subtasks}, scored_by or scorer
    if missing := [name for name in n_scored if name not in subtasks]:
        raise EdgewiseError(f"The task has no subtask {missing[0]!r} any more.")
    lists = {name: rows_of(subtasks[name]) for name in n_scored if subtasks[name].size}
    scored = {name: range(len(rows))[: n_scored[name]] for name, rows in lists.items()}
    seen = {prompt for name, rows in lists.items() for index in scored[name] for prompt in rows.prompts(index)}
    borrowed = {prompt for name in lists for prompt in _borrowed_prompts(own, task, subtasks[name], scored[name])}

    for name in n_scored.keys() - lists.keys():
        seen.update(drawn_problems(own, task, subtasks[name], range(n_scored[name])).values())

    fresh = {}
    for name, n in n_scored.items():
        subtask, rows = subtasks[name], lists.get(name)
        if rows:
            indices = _unseen_rows(name, rows, n, seen)
        else:
            indices = unseen_draws(scorer, task, subtask, n, count or n, seen)
        if rows and rows.need_partners:
            unused = [rows[i] for i in indices if apply_template(task.prompting, rows[i]).clean.strip() not in borrowed]
            if len({row.answer.strip() for row in unused}) > 1:
                subtask, indices = replace(subtask, source=Rows.of(unused, None)), range(len(unused))
            else:
                indices = []
        if indices:
            fresh[name] = draw_examples(scorer, task, subtask, indices[: count or n])
    lacking = [name for name in n_scored if name not in fresh]
    notice = (
        f"There is no figure on fresh examples for {listed(lacking)}, where the scored examples use nearly all of the "
        "problems. Lower `n`, or add problems."
    )
    if not fresh:
        raise EdgewiseError(notice)
    return FreshExamples(fresh, [notice] if lacking else [])


def drawn_problems(scorer: Scorer, task: Task, subtask: Subtask, indices: Sequence[int]) -> dict[int, str]:
    """The question of each of a function's examples. One with its own corrupted prompt is drawn until the two fit."""
    items = {index: first_draw(subtask, index, scorer.options.seed) for index in indices}
    redrawn = [index for index, item in items.items() if corrupted_of(item) is not None]
    examples = draw_examples(scorer, task, subtask, redrawn).examples if redrawn else {}
    return {i: (examples[i].clean if i in examples else question_of(item)).strip() for i, item in items.items()}


def unseen_draws(scorer: Scorer, task: Task, subtask: Subtask, first: int, count: int, seen: set[str]) -> list[int]:
    """There are none if they would all be one problem, whose figure would seem to have no error."""
    unseen: dict[int, str] = {}
    for start in range(first, first + _DRAWS_PER_FRESH * count, count):
        drawn = drawn_problems(scorer, task, subtask, range(start, start + count))
        unseen |= {index: problem for index, problem in drawn.items() if problem not in seen}
        if len(unseen) >= count:
            break
    return list(unseen) if len(set(unseen.values())) >= min(count, 2) else []


def stored_pairs(run: RunScores, subtask: str | None) -> dict[str, list[Pair]]:
    """The pairs that were scored, by subtask."""
    run.require_sound(subtask)
    return {result.name: result.record.pairs for result in run.scored(subtask)}


def fresh_pairs(
    scorer: Scorer, task: Task, run: RunScores, subtask: str | None, count: int | None = None
) -> tuple[dict[str, list[Pair]], FreshExamples]:
    """Fresh pairs for the subtasks of a stored run, whose task has been read again; and what they were made of.

    Under another metric than the run's, a subtask may get no pairs.
    """
    run.require_sound(subtask)
    results, own = run.scored(subtask), as_scored(scorer, run)
    _require_unchanged(own, task, results)
    fresh, pairs = draw_fresh(scorer, task, {result.name: result.record.drawn for result in results}, count, own), {}
    for name, drawn in fresh.subtasks.items():
        pairs[name] = make_pairs(scorer, drawn)[0]
        if not pairs[name] and own is scorer:
            raise EdgewiseError(f"None of the fresh examples of subtask {name!r} can be scored.")
    return pairs, fresh


def as_scored(scorer: Scorer, run: RunScores) -> Scorer:
    """A scorer that draws examples as the run did, whatever the metric of `scorer`. A function has the pairs of kl."""
    metric = run.arguments.metric
    if scorer.options.metric_name == metric:
        return scorer
    return scorer.with_options(metric=metric if metric in METRICS else "kl")


def _unseen_rows(name: str, rows: Rows, n_scored: int, seen: set[str]) -> Sequence[int]:
    if unseen := [index for index in range(n_scored, len(rows)) if seen.isdisjoint(rows.prompts(index))]:
        return unseen
    why = (
        f"all {n_scored} are scored" if n_scored >= len(rows) else "each of the rest shares a prompt with a scored one"
    )
    raise EdgewiseError(f"Subtask {name!r} has no fresh examples, since {why}. Lower `n`.")


def _borrowed_prompts(scorer: Scorer, task: Task, subtask: Subtask, indices: range) -> Iterator[str]:
    """The corrupted prompts that these rows took from other rows, without the shots or chat template around them."""
    rows = rows_of(subtask)
    if not rows.need_partners:
        return
    drawn = draw_examples(scorer, task, subtask, indices)
    for index in indices:
        question = apply_template(task.prompting, rows[index]).clean.strip()
        for example in drawn.partners.get(index, [drawn.examples[index]]):
            before, _, after = example.clean.rpartition(question)
            yield str(example.corrupted).removeprefix(before.rstrip()).removesuffix(after.lstrip()).strip()


def _require_unchanged(scorer: Scorer, task: Task, results: Sequence[SubtaskResult]) -> None:
    """In a list that was edited since, the examples after the first n may be the very ones that were scored."""
    records = {result.name: result.record for result in results}
    for subtask in task.subtasks:
        if subtask.size and (record := records.get(subtask.name)):
            drawn = draw_examples(scorer, task, subtask, range(min(record.drawn, subtask.size)))
            if not drawn.gave(record):
                raise EdgewiseError(
                    f"Subtask {subtask.name!r} has changed since it was scored, so none of it is surely fresh. "
                    "Score it again."
                )
