"""What `compare` found. It knocks nothing out, so these sentences speak of scores and never of circuits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from edgewise.findings.similarity import REMEDY, interval_text, measure_notes, p_text, sample_notes, tests_text
from edgewise.stats.comparison import ComparisonStatistics, RunPair, RunRow
from edgewise.stats.estimates import LEVEL
from edgewise.stats.results import SubtaskRow
from edgewise.stats.summary import Sampling
from edgewise.store.summaries import RunArguments
from edgewise.text import FURTHER, and_list, beside, counted, listed

LENGTH_RATIO = 1.25
"""Where one subtask's prompts are this many times as long as another's, length could explain a difference."""

MOST_LISTED = 6
_SIZE_RATIO = 1.1
_WHAT_A_SCORE_IS = ("method", "metric", "ablation", "patching", "steps")
_ONLY_SCORES = (
    "This compares scores, which also follow how the prompts look. Only the knockouts of `stability` test whether the "
    "circuit is the same."
)


def unequal_lengths(a: SubtaskRow | RunRow, b: SubtaskRow | RunRow) -> str | None:
    """Longer prompts move the scores by themselves, since attention is spread over more tokens."""
    shorter, longer = sorted((a.prompt_tokens, b.prompt_tokens))
    if longer <= LENGTH_RATIO * shorter:
        return None
    return (
        f"the prompts of {a.name} have {a.prompt_tokens:.0f} tokens on average, "
        f"and those of {b.name} have {b.prompt_tokens:.0f}"
    )


def comparison_findings(stats: ComparisonStatistics, notes: Sequence[str]) -> list[str]:
    """The pair of the two most stable runs leads."""
    runs = [run for run in stats.runs if run.stability.value is not None]
    most_stable = {run.name for run in sorted(runs, key=lambda run: run.stability.value or 0)[-2:]}
    first, *others = sorted(stats.pairs, key=lambda pair: {pair.a, pair.b} != most_stable)
    answer, *details = _pair_findings(first, stats)
    lines = [answer, *_what_was_compared(stats.runs), *details[:2], _ONLY_SCORES, *details[2:]]
    lines += measure_notes(stats.analysis)
    for run in runs:
        ceiling = "" if run.ceiling is None else f", under a noise ceiling of about {run.ceiling:.2f}"
        sentence = f"Stability of {run.name} is {interval_text(run.stability)}{ceiling}."
        if run.mean_shared and run.mean_shared.value is not None:
            sentence += f" The mean likeness of scores between its subtasks is {interval_text(run.mean_shared)}."
        lines += beside("Runs", sentence)
    for pair in others[: MOST_LISTED - 1]:
        lines += beside(FURTHER, *_pair_findings(pair, stats))
    if len(stats.pairs) > MOST_LISTED:
        lines += beside(FURTHER, f"The summary holds {len(stats.pairs) - MOST_LISTED} more pairs of runs.")
    lines += notes[:MOST_LISTED]
    if len(notes) > MOST_LISTED:
        lines += beside(FURTHER, f"The summary holds {counted(len(notes) - MOST_LISTED, 'more note')}.")
    if len({run.arguments.get("refine") or 0 for run in stats.runs}) > 1:
        lines.append("These runs differ in `--refine`, which moves their similarity, but not the likeness of scores.")
    return lines


def setting_of(run: RunRow) -> dict[str, str]:
    """A run's model, task and method, as far as they were stored."""
    method, metric = run.arguments.get("method"), run.arguments.get("metric")
    model = run.model.get("name")
    known = {
        "model": model and model + " with random weights" * bool(run.arguments.get("random_weights")),
        "task": run.task or run.arguments.get("task"),
        "method": method and f"{method}, under {metric}",
    }
    return {part: value for part, value in known.items() if value}


def _what_was_compared(runs: Sequence[RunRow]) -> Iterator[str]:
    settings, sentences = {run.name: setting_of(run) for run in runs}, []
    for part in settings[runs[0].name]:
        values = {name: setting[part] for name, setting in settings.items()}
        if len(distinct := set(values.values())) == 1:
            sentences.append(f"The {part} is {distinct.pop()}.")
        else:
            each = [f"{value} in {name}" for name, value in values.items()]
            sentences.append(f"The {part} is {', and '.join(each) if len(each) == 2 else listed(each)}.")
    if sentences:
        yield " ".join(sentences)


def low_accuracy_in(is_low: Mapping[str, bool]) -> list[str] | None:
    if not any(is_low.values()):
        return None
    where = "every run" if all(is_low.values()) else and_list([name for name in is_low if is_low[name]])
    return [f"Accuracy is low in {where}, so the scores there may not be of a circuit that does the task."]


def said_once(notes: Mapping[str, Iterable[str]]) -> list[str]:
    """Each of these runs' notes once. One that only some runs have starts with their names."""
    runs: dict[str, list[str]] = {}
    for name, of_run in notes.items():
        for note in of_run:
            runs.setdefault(note, []).append(name)
    return [note if names == [*notes] else f"{'; '.join(names)}: {note}" for note, names in runs.items()]


def _pair_findings(pair: RunPair, stats: ComparisonStatistics) -> list[str]:
    """The answer, and then the rest from the most important down."""
    a, b = (run for run in stats.runs if run.name in (pair.a, pair.b))
    scores, stability = list(_score_findings(pair)), list(_stability_findings(pair, a, b))
    if pair.obstacle:
        return [f"{pair.a} and {pair.b} get no verdict. {pair.obstacle}", *scores[:1]]
    sizes = [" ".join(sentences)] if (sentences := [*_total_change(a, b), *_accuracy_change(a, b)]) else []
    if not (scores and pair.pooled):
        return [*(stability or [f"The scores of {pair.a} and {pair.b} cannot be compared."]), *sizes]
    verdict, *rest = scores
    lengths = unequal_lengths(a, b) if pair.pooled.verdict in ("different", "too noisy") else None
    doubts = [f"Prompt length could explain a difference: {lengths}."] if lengths else []
    if pair.block_p is None or pair.block_p >= LEVEL or _differ_in_size(a, b):
        stability = beside("tests", *stability)
    return [" ".join([verdict, *_zeros(pair)]), *sizes, *doubts, *stability, *rest]


def _zeros(pair: RunPair) -> Iterator[str]:
    for name, nodes in (pair.b, pair.zero_in_b), (pair.a, pair.zero_in_a):
        if nodes:
            kind = "head" if all(".h" in node for node in nodes) else "node"
            more = [f"{len(nodes) - MOST_LISTED:,} more"] * (len(nodes) > MOST_LISTED)
            yield f"In {name}, {counted(len(nodes), kind)} fell to zero: {and_list([*nodes[:MOST_LISTED], *more])}."


def _total_change(a: RunRow, b: RunRow) -> Iterator[str]:
    if not (a.total and a.total.value and b.total and b.total.value is not None):
        return
    yield (
        f"The total score of all nodes went from {a.total.value:.3g} in {a.name} to {b.total.value:.3g} in {b.name} "
        f"({b.total.value / a.total.value - 1:+z.0%})."
    )


def _accuracy_change(a: RunRow, b: RunRow) -> Iterator[str]:
    if a.accuracy is not None and b.accuracy is not None:
        yield f"Accuracy is {a.accuracy:.0%} in {a.name}, and {b.accuracy:.0%} in {b.name}."


def _differ_in_size(a: RunRow, b: RunRow) -> bool:
    """By more than the few examples that a run may leave out."""
    return max(a.n, b.n) > _SIZE_RATIO * min(a.n, b.n)


def _stability_findings(pair: RunPair, a: RunRow, b: RunRow) -> Iterator[str]:
    if pair.shared_difference and pair.shared_difference.value is not None:
        difference = interval_text(pair.shared_difference)
        yield f"The mean likeness of scores between subtasks in {pair.a}, minus that in {pair.b}, is {difference}."
    gap = pair.difference.value
    if gap is None:
        return
    if _differ_in_size(a, b):
        yield (
            f"The stabilities of {pair.a} and {pair.b} get no verdict. They have {a.n:g} and {b.n:g} examples per "
            "subtask, and more examples alone raise stability. Give both the same `--n`."
        )
        return
    tests = tests_text({"block-level": pair.block_p, "the paper's t-test": pair.t_test_p})
    tests = f" ({tests})" if tests else ""
    if pair.block_p is not None and pair.block_p < LEVEL:
        more, less = (pair.a, pair.b) if gap > 0 else (pair.b, pair.a)
        yield f"{more} is more stable than {less}, by {abs(gap):.2f}{tests}."
    else:
        why = "has too few blocks to be tested against" if pair.block_p is None else "cannot be told from"
        yield f"The gap of {abs(gap):.2f} in stability between {pair.a} and {pair.b} {why} noise{tests}."


def _score_findings(pair: RunPair) -> Iterator[str]:
    pooled = pair.pooled
    if pooled is None or pooled.similarity.value is None:
        return
    verdict = "too noisy to judge" if pooled.verdict == "too noisy" else pooled.verdict
    answer = f"The scores of {pair.a} and {pair.b} are {verdict}"
    if verdict == "untested":
        answer = f"The scores of {pair.a} and {pair.b} get no verdict"
    ceiling = "" if pooled.ceiling is None else f", ceiling {pooled.ceiling:.2f}"
    test = "" if pooled.p_value is None else f", {p_text(pooled.p_value)}"
    raw = f"{interval_text(pooled.similarity)}{ceiling}{test}"
    if pooled.shared and pooled.shared.value is not None:
        yield f"{answer}: the likeness of scores is {interval_text(pooled.shared)}."
        yield from beside("between-runs", f"The similarity of {pair.a} and {pair.b} is {raw}.")
    else:
        yield f"{answer}: their similarity is {raw}."
    if len(pair.subtasks) > 1:
        verdicts = [subtask.verdict for subtask in pair.subtasks]
        different, alike = verdicts.count("different"), verdicts.count("alike")
        yield from beside(
            "between-runs",
            f"Of the {len(verdicts)} subtasks in both, the scores are different in {different}, alike in {alike}, and "
            f"too noisy or untested in {len(verdicts) - different - alike}.",
        )


def comparison_notes(
    stats: ComparisonStatistics, samplings: Mapping[str, Sampling], common: Mapping[tuple[str, str], bool]
) -> Iterator[str]:
    """`common` has each two runs with examples in common, and whether their blocks can be separated."""
    rows = {run.name: run for run in stats.runs}
    for pair in stats.pairs:
        both, a, b = f"{pair.a} and {pair.b}", rows[pair.a], rows[pair.b]
        if not pair.same_graph:
            yield f"{both} have different graphs, so their scores cannot be compared edge by edge."
        elif samplings[pair.a].blocks.keys() != samplings[pair.b].blocks.keys():
            yield f"{both} do not have the same subtasks, so their pooled scores mix different ones."
        if pair.same_graph and (pair.a, pair.b) in common:
            yield (
                f"{both} have examples in common, whose noise would look like similarity. So they are compared on "
                "blocks that share none, such as opposite halves. On a generated task, different seeds would avoid "
                "this."
                if common[pair.a, pair.b]
                else f"{both} have examples in common, in blocks that cannot be separated, so there is no figure for "
                f"how alike their pooled scores are. {REMEDY}"
            )
        fewest = min(a.subtasks, b.subtasks)
        if fewest == 2:
            yield f"The t-test between {both} needs three subtasks in each."
        if fewest > 1 and a.n != b.n and not _differ_in_size(a, b):
            yield f"{both} have {a.n:g} and {b.n:g} examples per subtask. More examples alone raise stability."
    yield from said_once({name: sample_notes(sampling) for name, sampling in samplings.items()})


def obstacle(a: RunArguments, b: RunArguments, has_floor: bool, corrupted_alike: bool) -> str | None:
    """Why a verdict between two runs would mislead, if it would."""
    ours, theirs = a.to_json(), b.to_json()
    if differing := [name for name in _WHAT_A_SCORE_IS if ours.get(name) != theirs.get(name)]:
        settings = and_list([f"`--{name}` ({ours.get(name)} against {theirs.get(name)})" for name in differing])
        return f"They differ in {settings}, which gives different scores for one model and task. Score both alike."
    if not has_floor and (a.refine or 0) != (b.refine or 0):
        return "Exact scores in only one would pass for a difference, so give both the same `--refine`."
    if not corrupted_alike:
        return (
            "All rows of a run have one corrupted prompt, which the other run does not keep to, so any difference "
            "could be that prompt's alone. Give each row a corrupted prompt of its own."
        )
    return None
