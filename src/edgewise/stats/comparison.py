"""The statistics of runs that differ in their model, checkpoint, prompts or task, and the sentences that state them.

A comparison knocks nothing out. Scores follow how prompts look, so its sentences speak of scores and never of circuits.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from statistics import median, mode

from edgewise.circuits.blocks import Blocks
from edgewise.circuits.graph import Graph
from edgewise.errors import EdgewiseError
from edgewise.options.groups import AnalysisOptions, ComparisonOptions
from edgewise.stats.estimates import LEVEL, Estimate
from edgewise.stats.findings import interval_text, p_text, tests_text, unequal_lengths
from edgewise.stats.groups import compare_stability
from edgewise.stats.noise_ceiling import noise_ceiling
from edgewise.stats.notes import REMEDY, measure_notes, sample_notes
from edgewise.stats.overlap import disjoint_blocks, share_examples
from edgewise.stats.permutation_test import same_circuit_p
from edgewise.stats.results import ComparisonStatistics, Evidence, Judgement, RunPair, RunRow
from edgewise.stats.score_verdicts import judge
from edgewise.stats.shared import shared_circuits
from edgewise.stats.similarity import similarities
from edgewise.stats.subtasks import Subtasks, SubtaskScores, blocks_of, median_n, pool
from edgewise.stats.summary import MeasuredRun, stored_settings
from edgewise.stats.top_edges import differences, side_by_side
from edgewise.text import counted

MOST_LISTED = 6
_ONLY_SCORES = (
    "This compares scores, which also follow how the prompts look. Only the knockouts of `stability` test whether the "
    "circuit is the same."
)

_DEFAULT = ComparisonOptions()


def compare(
    runs: Mapping[str, tuple[Graph, Subtasks]],
    analysis: AnalysisOptions = _DEFAULT,
    floors: Mapping[str, SubtaskScores | None] | None = None,
    obstacle: Callable[[str, str], str | None] = lambda a, b: None,
) -> ComparisonStatistics:
    """`obstacle` is given the names of two runs, and says why a verdict between them would mislead, if it would."""
    if len(runs) < 2:
        raise EdgewiseError(f"A comparison needs at least two runs, and got {len(runs)}.")
    measured = [
        MeasuredRun(subtasks, graph, analysis, floors[name] if floors else None, name)
        for name, (graph, subtasks) in runs.items()
    ]
    pairs = list(combinations(measured, 2))
    graph = mode(run.graph for run in measured)
    notes = [note for a, b in pairs for note in _pair_notes(a, b)]
    notes += [f"{run.name}: {note}" for run in measured for note in sample_notes(run.subtasks, run.similarity)]
    return ComparisonStatistics(
        analysis=stored_settings(analysis),
        runs=[_describe(run) for run in measured],
        pairs=[_compare_pair(a, b, analysis, obstacle(a.name, b.name)) for a, b in pairs],
        side_by_side=side_by_side([run.pooled for run in measured if run.graph == graph], graph, analysis.top),
        notes=notes,
    )


def _describe(run: MeasuredRun) -> RunRow:
    ceilings = [ceiling for ceiling in run.ceilings if ceiling is not None]
    return RunRow(
        name=run.name,
        subtasks=len(run.subtasks),
        edges=run.graph.n_edges,
        n=median_n(run.subtasks),
        accuracy=run.pooled.accuracy,
        prompt_tokens=run.pooled.prompt_tokens,
        ceiling=median(ceilings) if ceilings else None,
        stability=run.stability,
        mean_shared=run.shared.stability() if run.shared else None,
    )


def _compare_pair(a: MeasuredRun, b: MeasuredRun, analysis: AnalysisOptions, obstacle: str | None) -> RunPair:
    same_graph = a.graph == b.graph
    judgements = _judge_scores(a, b, analysis, obstacle) if same_graph else []
    return RunPair(
        a=a.name,
        b=b.name,
        **dict(compare_stability(a.similarity, b.similarity)),
        shared_difference=compare_stability(a.shared, b.shared).difference if a.shared and b.shared else None,
        obstacle=obstacle,
        same_graph=same_graph,
        pooled=judgements[0] if same_graph else None,
        subtasks=judgements[1:],
        differences=differences(a.pooled, b.pooled, a.graph, analysis) if same_graph else None,
    )


def _judge_scores(a: MeasuredRun, b: MeasuredRun, analysis: AnalysisOptions, obstacle: str | None) -> list[Judgement]:
    """The verdict on the two runs' pooled scores, and then on each subtask that both runs have."""
    floor = pool([a.floor, b.floor], "floor").blocks if a.floor and b.floor else None
    by_subtask = [
        _evidence([ours], [theirs], floor, analysis).model_copy(update={"name": ours.name})
        for ours in a.subtasks
        for theirs in b.subtasks
        if ours.name == theirs.name
    ]
    pooled = _evidence(a.subtasks, b.subtasks, floor, analysis)
    withheld = {"verdict": "untested", "p_value": None, "n_needed": None} if obstacle else {}
    judgements = judge([pooled], analysis.margin) + judge(by_subtask, analysis.margin)
    return [judgement.model_copy(update=withheld) for judgement in judgements]


def _evidence(ours: Subtasks, theirs: Subtasks, floor: Blocks | None, analysis: AnalysisOptions) -> Evidence:
    """Each side is pooled, from blocks that share no example with the other side's."""
    kept = disjoint_blocks(blocks_of(ours), blocks_of(theirs))
    if kept is None:
        return Evidence(
            similarity=Estimate(), ceilings=(None, None), p_value=None, n=0, shared=Estimate() if floor else None
        )
    subtasks = list(map(SubtaskScores.only, [*ours, *theirs], kept))
    pools = pool(subtasks[: len(ours)], "first"), pool(subtasks[len(ours) :], "second")
    x, y = blocks_of(pools)
    return Evidence(
        similarity=similarities(pools, analysis).pair(0, 1),
        ceilings=(noise_ceiling(x, analysis), noise_ceiling(y, analysis)),
        p_value=same_circuit_p(x, y, seed=analysis.seed),
        n=min(x.n, y.n),
        shared=shared_circuits(pools, floor).pair(0, 1) if floor else None,
    )


def _pair_notes(a: MeasuredRun, b: MeasuredRun) -> Iterator[str]:
    both, ours, theirs = f"{a.name} and {b.name}", blocks_of(a.subtasks), blocks_of(b.subtasks)
    if a.graph != b.graph:
        yield f"{both} have different graphs, so their scores cannot be compared edge by edge."
    elif set(a.names) != set(b.names):
        yield f"{both} do not have the same subtasks, so their pooled scores mix different ones."
    if a.graph == b.graph and share_examples(ours, theirs):
        yield (
            f"{both} have examples in common, whose noise would look like similarity. So they are compared on blocks "
            "that share none, such as opposite halves. On a generated task, different seeds would avoid this."
            if disjoint_blocks(ours, theirs)
            else f"{both} have examples in common, in blocks that cannot be separated, so there is no figure for how "
            f"alike their pooled scores are. {REMEDY}"
        )
    fewest, n_a, n_b = min(len(ours), len(theirs)), median_n(a.subtasks), median_n(b.subtasks)
    if fewest == 2:
        yield f"The t-test between {both} needs three subtasks in each."
    if fewest > 1 and n_a != n_b:
        yield f"{both} have {n_a:g} and {n_b:g} examples per subtask. More examples alone raise stability."


def comparison_findings(stats: ComparisonStatistics) -> list[str]:
    runs = [run for run in stats.runs if run.stability.value is not None]
    most_stable = {run.name for run in sorted(runs, key=lambda run: run.stability.value or 0)[-2:]}
    pairs = sorted(stats.pairs, key=lambda pair: {pair.a, pair.b} != most_stable)
    lines = [*_pair_findings(pairs[0], stats), _ONLY_SCORES, *measure_notes(stats.analysis)]
    for run in runs:
        ceiling = "" if run.ceiling is None else f", under a noise ceiling of about {run.ceiling:.2f}"
        lines.append(f"Stability of {run.name} is {interval_text(run.stability)}{ceiling}.")
        if run.mean_shared and run.mean_shared.value is not None:
            lines[-1] += f" The mean likeness of scores between its subtasks is {interval_text(run.mean_shared)}."
    for pair in pairs[1:MOST_LISTED]:
        lines += _pair_findings(pair, stats)
    if len(pairs) > MOST_LISTED:
        lines.append(f"The summary holds {len(pairs) - MOST_LISTED} more pairs of runs.")
    lines += stats.notes[:MOST_LISTED]
    if len(stats.notes) > MOST_LISTED:
        lines.append(f"The summary holds {counted(len(stats.notes) - MOST_LISTED, 'more note')}.")
    return lines


def _pair_findings(pair: RunPair, stats: ComparisonStatistics) -> list[str]:
    scores, stability = list(_score_findings(pair)), list(_stability_findings(pair))
    if pair.obstacle:
        return [f"{pair.a} and {pair.b} get no verdict. {pair.obstacle}", *scores[:1]]
    if not (scores and pair.pooled):
        return stability
    lengths = unequal_lengths(*(run for run in stats.runs if run.name in (pair.a, pair.b)))
    if lengths and pair.pooled.verdict in ("different", "too noisy"):
        scores.insert(1, f"Prompt length could explain a difference: {lengths}.")
    return scores + stability if pair.pooled.shared else stability + scores


def _stability_findings(pair: RunPair) -> Iterator[str]:
    if pair.shared_difference and pair.shared_difference.value is not None:
        difference = interval_text(pair.shared_difference)
        yield f"The mean likeness of scores between subtasks in {pair.a}, minus that in {pair.b}, is {difference}."
    gap = pair.difference.value
    if gap is None:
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
    ceiling = "" if pooled.ceiling is None else f", ceiling {pooled.ceiling:.2f}"
    test = "" if pooled.p_value is None else f", {p_text(pooled.p_value)}"
    raw = f"{interval_text(pooled.similarity)}{ceiling}{test}"
    if pooled.shared and pooled.shared.value is not None:
        yield (
            f"The pooled scores of {pair.a} and {pair.b} are {verdict}: the likeness of scores is "
            f"{interval_text(pooled.shared)}. Any two texts have 0, and two samples of one task have 1. The raw "
            f"similarity is {raw}."
        )
    else:
        yield f"The pooled scores of {pair.a} and {pair.b} are {verdict}: similarity {raw}."
    if len(pair.subtasks) > 1:
        verdicts = [subtask.verdict for subtask in pair.subtasks]
        different, alike = verdicts.count("different"), verdicts.count("alike")
        yield (
            f"Of the {len(verdicts)} subtasks in both, the scores are different in {different}, alike in {alike}, and "
            f"too noisy or untested in {len(verdicts) - different - alike}."
        )
