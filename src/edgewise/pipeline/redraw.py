"""Drawing a run's task again: for examples that its scores have not seen, or for its own under another metric.

    draw_fresh          examples that share no prompt with a scored one, for `--transfer`
    pairs_to_evaluate   the run's own pairs, or fresh ones, under any metric
    split_examples      fresh pairs for the two held-out sets of `prune`, or else the run's own blocks

Freshness is decided on the text, before any pair is made, since a fresh row must take its partner from fresh rows.
held_out.py has the rule for pairs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from edgewise.engine.pairs import UNKNOWN_CLASS, Pair, cut_at_fork
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import pair_notices
from edgewise.options.groups import METRICS
from edgewise.pipeline.examples import SubtaskExamples, draw_examples
from edgewise.pipeline.held_out import Split, SubtaskSplit, split_blocks, three_sets
from edgewise.pipeline.pairs import make_pairs, partners_by_response
from edgewise.store.scores import RunScores, SubtaskRecord
from edgewise.tasks.examples import corrupted_of, question_of
from edgewise.tasks.pairing import Rows
from edgewise.tasks.prompting import apply_template
from edgewise.tasks.task import Subtask, Task, first_draw, rows_of
from edgewise.text import listed
from edgewise.workers.scorer import Scorer

Pairs = dict[str, list[Pair]]

_DRAWS_PER_FRESH = 10  # how far a function's draws are searched for problems that were not scored
_OWN = "The run's own examples were split three ways, and the mask starts from the training ones' scores alone."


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
        seen.update(_drawn_problems(own, task, subtasks[name], range(n_scored[name])).values())

    fresh = {}
    for name, n in n_scored.items():
        subtask, rows = subtasks[name], lists.get(name)
        if rows:
            indices = _unseen_rows(name, rows, n, seen)
        else:
            indices = _unseen_draws(scorer, task, subtask, n, count or n, seen)
        if rows and rows.need_partners:
            unused = [rows[i] for i in indices if apply_template(task.prompting, rows[i]).clean.strip() not in borrowed]
            left = Rows.of(unused, None)
            if left.can_lend() or (left and not scorer.options.needs_corrupted):
                subtask, indices = replace(subtask, source=left), range(len(left))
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
    partners = partners_by_response(scorer, drawn, indices) if drawn.pairs else drawn.partners
    for index in indices:
        question = apply_template(task.prompting, rows[index]).clean.strip()
        for example in partners.get(index, [drawn.examples[index]]):
            before, _, after = example.clean.rpartition(question)
            yield str(example.corrupted).removeprefix(before.rstrip()).removesuffix(after.lstrip()).strip()


def _drawn_problems(scorer: Scorer, task: Task, subtask: Subtask, indices: Sequence[int]) -> dict[int, str]:
    """The question of each of a function's examples. One with its own corrupted prompt is drawn until the two fit."""
    items = {index: first_draw(subtask, index, scorer.options.seed) for index in indices}
    redrawn = [index for index, item in items.items() if corrupted_of(item) is not None]
    examples = draw_examples(scorer, task, subtask, redrawn).examples if redrawn else {}
    return {i: (examples[i].clean if i in examples else question_of(item)).strip() for i, item in items.items()}


def _unseen_draws(scorer: Scorer, task: Task, subtask: Subtask, first: int, count: int, seen: set[str]) -> list[int]:
    """There are none if they would all be one problem, whose figure would seem to have no error."""
    unseen: dict[int, str] = {}
    for start in range(first, first + _DRAWS_PER_FRESH * count, count):
        drawn = _drawn_problems(scorer, task, subtask, range(start, start + count))
        unseen |= {index: problem for index, problem in drawn.items() if problem not in seen}
        if len(unseen) >= count:
            break
    return list(unseen) if len(set(unseen.values())) >= min(count, 2) else []


def pairs_to_evaluate(
    scorer: Scorer, read_task: Callable[[], Task], run: RunScores, subtask: str | None, fresh: bool
) -> tuple[Pairs, list[str]]:
    """Each subtask's pairs under the metric of `scorer`, and notices about them.

    A subtask that the metric leaves no example of is left out, as a run under that metric leaves it out.
    """
    run.require_sound(subtask)
    if fresh:
        pairs, drawn = _fresh_pairs(scorer, read_task(), run, subtask)
        notices = drawn.notices
    else:
        pairs, notices = _own_pairs(scorer, read_task, run, subtask)
    metric = scorer.options.metric_name
    if not any(pairs.values()):
        raise EdgewiseError(
            f"Under {metric}, no example is left to run. Logit-diff and prob-diff need a wrong answer that some token "
            "tells from the right one. Score a task with such a `wrong_answer`, or use the run's own metric."
        )
    if empty := [name for name in pairs if not pairs[name]]:
        notices = [*notices, f"Under {metric}, no example is left in {listed(empty)}."]
    return {name: each for name, each in pairs.items() if each}, list(notices)


def _fresh_pairs(
    scorer: Scorer, task: Task, run: RunScores, subtask: str | None, count: int | None = None
) -> tuple[Pairs, FreshExamples]:
    """Fresh pairs, and what they were made of. Under another metric than the run's, a subtask may get none."""
    records, own = [result.record for result in run.scored(subtask)], _as_scored(scorer, run)
    # In a list that was edited since, the examples after the first n may be the very ones that were scored.
    lists = {each.name for each in task.subtasks if each.size}
    if changed := _first_changed(own, task, [record for record in records if record.name in lists]):
        raise EdgewiseError(
            f"Subtask {changed!r} has changed since it was scored, so none of it is surely fresh. Score it again."
        )
    fresh, pairs = draw_fresh(scorer, task, {record.name: record.drawn for record in records}, count, own), {}
    for name, drawn in fresh.subtasks.items():
        pairs[name] = make_pairs(scorer, drawn)[0]
        if not pairs[name] and own is scorer:
            raise EdgewiseError(f"None of the fresh examples of subtask {name!r} can be scored.")
    return pairs, fresh


def _own_pairs(
    scorer: Scorer, read_task: Callable[[], Task], run: RunScores, subtask: str | None
) -> tuple[Pairs, list[str]]:
    """The examples that were scored, as the pairs of the metric of `scorer`.

    A metric shapes its pairs: logit-diff ends them where the two answers part, and prob-diff needs every accepted
    answer. It can even change which corrupted prompt is chosen. So the examples are drawn from the task again, as a run
    under that metric would draw them. Without the task, the stored pairs of kl still give those of logit-diff.
    """
    records, metric = [result.record for result in run.scored(subtask)], scorer.options.metric_name
    stored = {record.name: record.pairs for record in records}
    are_labelled = all(pair.is_graded and UNKNOWN_CLASS not in pair.wrong for own in stored.values() for pair in own)
    has_whole_answers = _takes_whole_answers(run.arguments.metric) and are_labelled
    if metric == run.arguments.metric or (has_whole_answers and _takes_whole_answers(metric)):
        return stored, []
    try:
        if changed := _first_changed(_as_scored(scorer, run), task := read_task(), records):
            raise EdgewiseError(
                f"Subtask {changed!r} no longer gives the examples that were scored. Restore it, or score it again."
            )
    except EdgewiseError as error:
        if not (has_whole_answers and metric == "logit-diff"):
            raise EdgewiseError(
                f"The run's pairs were made for {run.arguments.metric}, so {metric} needs its task. {error}"
            ) from None
        pairs = {name: [cut for cut in map(cut_at_fork, own) if isinstance(cut, Pair)] for name, own in stored.items()}
        before, after = (sum(map(len, each.values())) for each in (stored, pairs))
        were_cut = (
            "The pairs were cut from the stored ones, so a few can differ from those of a run under logit-diff. "
            f"Drawing them again needs the run's task. {error}"
        )
        return pairs, [*_undecided_notices(before, before - after), were_cut]
    subtasks = {each.name: each for each in task.subtasks}
    made = {r.name: make_pairs(scorer, draw_examples(scorer, task, subtasks[r.name], range(r.drawn))) for r in records}
    undecided = sum(left_out["undecided"] for _, left_out in made.values())
    notices = _undecided_notices(sum(record.drawn for record in records), undecided)
    return {name: pairs for name, (pairs, _) in made.items()}, notices


def _first_changed(as_scored: Scorer, task: Task, records: Sequence[SubtaskRecord]) -> str | None:
    """The name of a subtask that the task lacks, or that would not give the scored examples again."""
    subtasks = {each.name: each for each in task.subtasks}
    for record in records:
        found = subtasks.get(record.name)
        drawn = found and draw_examples(as_scored, task, found, range(min(record.drawn, found.size or record.drawn)))
        if not (drawn and drawn.gave(record)):
            return record.name
    return None


def _as_scored(scorer: Scorer, run: RunScores) -> Scorer:
    """A scorer that draws examples as the run did, whatever the metric of `scorer`. A function has the pairs of kl."""
    metric = run.arguments.metric
    if scorer.options.metric_name == metric:
        return scorer
    return scorer.with_options(metric=metric if metric in METRICS else "kl")


def _takes_whole_answers(metric: str) -> bool:
    """Metric functions have the same pairs as kl."""
    return metric == "kl" or metric not in METRICS


def _undecided_notices(drawn: int, undecided: int) -> list[str]:
    return list(pair_notices(drawn, +Counter(undecided=undecided), resized=0, merged=0))


def split_examples(
    scorer: Scorer, read_task: Callable[[], Task], run: RunScores, subtask: str | None, held_out: int
) -> Split:
    """Where the task has examples that the run did not score, the two held-out sets are drawn from those.

    Otherwise the run's own blocks are split, and the mask starts from the training blocks' scores alone.
    """
    run.require_sound(subtask)
    results = run.scored(subtask)
    each, notices = max(ceil(held_out / len(results)), 2), [_OWN]
    try:
        parts = _with_fresh(scorer, read_task(), run, subtask, each)
    except EdgewiseError as error:
        parts, notices = None, [f"{_OWN} No others could be drawn: {error}"]
    if parts:
        return three_sets(run, subtask, parts, [])
    return three_sets(run, subtask, {result.name: split_blocks(result, each) for result in results}, notices)


def _with_fresh(
    scorer: Scorer, task: Task, run: RunScores, subtask: str | None, each: int
) -> dict[str, SubtaskSplit] | None:
    """None if a list has too few rows left: less than are wanted, and less than half as many as were scored."""
    results, subtasks = run.scored(subtask), {subtask.name: subtask for subtask in task.subtasks}
    least = {result.name: min(2 * each, result.record.drawn / 2) for result in results}
    sizes = ((subtasks[r.name].size, r.record.drawn + least[r.name]) for r in results if r.name in subtasks)
    if any(size and size < needed for size, needed in sizes):
        return None
    (pairs, fresh), parts = _fresh_pairs(scorer, task, run, subtask, 2 * each), {}
    for result in results:
        own, held_out = subtasks[result.name], pairs.get(result.name, [])
        if not own.size:
            sets = _split_draws(scorer, task, own, result.record, held_out, each)
        elif (drawn := fresh.subtasks.get(result.name)) and len(drawn.to_score) >= least[result.name]:
            # A row's partner and shots are in its own block.
            halves = [[pair for pair in held_out if pair.block % 2 == half] for half in (0, 1)]
            if not all(halves):
                return None
            sets = [result.record.pairs, *halves]
        else:
            return None
        parts[result.name] = SubtaskSplit(sets, result.blocks.mean())
    return parts


def _split_draws(
    scorer: Scorer, task: Task, subtask: Subtask, record: SubtaskRecord, held_out: Sequence[Pair], each: int
) -> list[list[Pair]]:
    """All the draws of one problem go into one set."""
    problems = _drawn_problems(scorer, task, subtask, sorted({pair.index for pair in held_out}))
    half_of = {problem: index % 2 for index, problem in reversed(problems.items())}  # that of its first draw
    halves = [[pair for pair in held_out if half_of[problems[pair.index]] == half] for half in (0, 1)]
    first = max(problems, default=record.drawn) + 1  # beyond all that `evaluate --fresh` would draw
    wanted = 2 * each - record.drawn
    unseen = _unseen_draws(scorer, task, subtask, first, wanted, set(half_of))[:wanted] if wanted > 0 else []
    more = make_pairs(scorer, draw_examples(scorer, task, subtask, unseen))[0] if unseen else []
    return [record.pairs + more, *halves]
