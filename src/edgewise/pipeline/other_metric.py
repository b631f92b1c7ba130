"""A run's examples as the pairs of another metric than the one that scored them.

A metric shapes its pairs: logit-diff ends them where the two answers part, and prob-diff needs every accepted answer.
It can even change which corrupted prompt is chosen. So the examples are drawn from the task again, as a run under that
metric would draw them. Without the task, the stored pairs of kl still give those of logit-diff.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from edgewise.engine.pairs import UNKNOWN_CLASS, Pair, cut_at_fork
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import pair_notices
from edgewise.options.groups import METRICS
from edgewise.pipeline.examples import draw_examples
from edgewise.pipeline.held_out import as_scored, stored_pairs
from edgewise.pipeline.pairs import make_pairs
from edgewise.store.scores import RunScores
from edgewise.tasks.task import Task
from edgewise.text import listed
from edgewise.workers.scorer import Scorer

Pairs = dict[str, list[Pair]]


def pairs_under_metric(
    scorer: Scorer, read_task: Callable[[], Task], run: RunScores, subtask: str | None
) -> tuple[Pairs, list[str]]:
    """The run's examples under the metric of `scorer`, for the subtasks that keep any; and notices."""
    stored, metric = stored_pairs(run, subtask), scorer.options.metric_name
    are_labelled = all(UNKNOWN_CLASS not in pair.answer + pair.wrong for pairs in stored.values() for pair in pairs)
    has_whole_answers = _takes_whole_answers(run.arguments.metric) and are_labelled
    if has_whole_answers and _takes_whole_answers(metric):
        return stored, []
    try:
        task = _unchanged(read_task(), as_scored(scorer, run), run, subtask)
    except EdgewiseError as error:
        if not (has_whole_answers and metric == "logit-diff"):
            raise EdgewiseError(
                f"The run's pairs were made for {run.arguments.metric}, so {metric} needs its task. {error}"
            ) from None
        pairs, notices = _cut(stored)
        notices.append(
            "The pairs were cut from the stored ones, so a few can differ from those of a run under logit-diff. "
            f"Drawing them again needs the run's task. {error}"
        )
    else:
        pairs, notices = _drawn_again(scorer, task, run, subtask)
    return without_empty_subtasks(pairs, metric, notices)


def without_empty_subtasks(pairs: Pairs, metric: str, notices: list[str]) -> tuple[Pairs, list[str]]:
    """A subtask that the metric leaves no example of is left out, as a run under that metric leaves it out."""
    if not any(pairs.values()):
        raise EdgewiseError(
            f"Under {metric}, no example is left to run. Logit-diff and prob-diff need a wrong answer that some token "
            "tells from the right one. Score a task with such a `wrong_answer`, or use the run's own metric."
        )
    if empty := [name for name in pairs if not pairs[name]]:
        notices = [*notices, f"Under {metric}, no example is left in {listed(empty)}."]
    return {name: each for name, each in pairs.items() if each}, list(notices)


def _takes_whole_answers(metric: str) -> bool:
    """Metric functions have the same pairs as kl."""
    return metric == "kl" or metric not in METRICS


def _unchanged(task: Task, as_run: Scorer, run: RunScores, subtask: str | None) -> Task:
    """Refuses a task that would not give the run's own pairs again."""
    subtasks = {each.name: each for each in task.subtasks}
    for record in (result.record for result in run.scored(subtask)):
        found = subtasks.get(record.name)
        drawn = found and draw_examples(as_run, task, found, range(min(record.drawn, found.size or record.drawn)))
        if not (drawn and drawn.gave(record)):
            raise EdgewiseError(
                f"Subtask {record.name!r} no longer gives the examples that were scored. Restore it, or score it again."
            )
    return task


def _drawn_again(scorer: Scorer, task: Task, run: RunScores, subtask: str | None) -> tuple[Pairs, list[str]]:
    subtasks, records = {each.name: each for each in task.subtasks}, [each.record for each in run.scored(subtask)]
    pairs, undecided = {}, 0
    for record in records:
        drawn = draw_examples(scorer, task, subtasks[record.name], range(record.drawn))
        pairs[record.name], left_out = make_pairs(scorer, drawn)
        undecided += left_out["undecided"]
    return pairs, _undecided_notices(sum(record.drawn for record in records), undecided)


def _cut(stored: Mapping[str, list[Pair]]) -> tuple[Pairs, list[str]]:
    pairs = {name: [cut for cut in map(cut_at_fork, each) if isinstance(cut, Pair)] for name, each in stored.items()}
    before, after = (sum(map(len, each.values())) for each in (stored, pairs))
    return pairs, _undecided_notices(before, before - after)


def _undecided_notices(drawn: int, undecided: int) -> list[str]:
    return list(pair_notices(drawn, +Counter(undecided=undecided), resized=0, merged=0))
