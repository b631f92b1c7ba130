"""How alike scores are, between a study's subtasks and between the runs of `compare`, in plain sentences.

Scores follow how prompts look, so these sentences speak of scores and never of circuits. A *note* says why a figure is
missing, or should not be taken at face value.
"""

from collections.abc import Iterator
from statistics import median

from edgewise.findings.stability import headline, verdict_findings
from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.results import (
    AnalysisSettings,
    ComparisonStatistics,
    Mantel,
    RunPair,
    RunRow,
    StabilityStatistics,
    SubtaskRow,
)
from edgewise.stats.similarity import LOW_CEILING, Similarities
from edgewise.stats.subtasks import Subtasks, drop_constant_blocks
from edgewise.text import counted, listed

LENGTH_RATIO = 1.25
"""Where one subtask's prompts are this many times as long as another's, length could explain a difference."""


def findings(stats: StabilityStatistics, parts: str = "heads and MLPs") -> list[str]:
    """The verdict comes first, and then the likeness of the scores. `parts` names the graph's nodes."""
    if stats.stability.value is None:
        return [*stats.notes, *_ceilings(stats)]
    return [
        headline(stats, parts),
        *verdict_findings(stats, parts),
        *(note for note in stats.notes if note.startswith(OVERLAP)),
        *floor_notes(stats),
        *_shared(stats),
        _stability(stats),
        *measure_notes(stats.analysis),
        *_ceilings(stats),
        *_constant_subtasks(stats),
        *_families(stats),
        *_epsilon(stats),
        *_contrast(stats),
        *_accuracy(stats),
        *_core(stats),
    ]


def interval_text(figure: Interval) -> str:
    if figure.low is None or figure.high is None:
        return f"{figure.value:.2f} (too few blocks for an interval)"
    digits = 2 if figure.high - figure.low > 0.02 else 3
    return f"{figure.value:.{digits}f} (95% interval {figure.low:.{digits}f} to {figure.high:.{digits}f})"


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def tests_text(p_values: dict[str, float | None]) -> str:
    return "; ".join(f"{test} {p_text(p)}" for test, p in p_values.items() if p is not None)


def unequal_lengths(a: SubtaskRow | RunRow, b: SubtaskRow | RunRow) -> str | None:
    """Longer prompts move the scores by themselves, since attention is spread over more tokens."""
    shorter, longer = sorted((a.prompt_tokens, b.prompt_tokens))
    if longer <= LENGTH_RATIO * shorter:
        return None
    return (
        f"the prompts of {a.name} have {a.prompt_tokens:.0f} tokens on average, "
        f"and those of {b.name} have {b.prompt_tokens:.0f}"
    )


def _shared(stats: StabilityStatistics) -> Iterator[str]:
    if not (stats.floor and stats.mean_shared) or stats.mean_shared.value is None:
        return
    yield (
        f"The likeness of two subtasks' scores is {interval_text(stats.mean_shared)} on average, where 0 is that of "
        f"{stats.floor.name}, and 1 that of two samples of one subtask. It follows how the prompts look, and so is no "
        "verdict."
    )


def _stability(stats: StabilityStatistics) -> str:
    text = f"Stability over {len(stats.subtasks)} subtasks is {interval_text(stats.stability)}."
    if stats.floor and any(value is not None for value in stats.floor.similarity):
        typical = median(value for value in stats.floor.similarity if value is not None)
        text += (
            f" That is the paper's measure, by which even a subtask and {stats.floor.name} reach about {typical:.2f}."
        )
    return text


def _ceilings(stats: StabilityStatistics) -> Iterator[str]:
    if ceilings := [row.ceiling for row in stats.subtasks if row.ceiling is not None]:
        extremes = f" (from {min(ceilings):.2f} to {max(ceilings):.2f})" if len(ceilings) > 1 else ""
        yield (
            "The noise ceiling, a subtask's similarity to a fresh sample of itself, is about "
            f"{median(ceilings):.2f}{extremes}."
        )


def _constant_subtasks(stats: StabilityStatistics) -> Iterator[str]:
    if constant := [name for i, name in enumerate(stats.names) if stats.similarity[i][i] is None]:
        yield f"Stability leaves out {listed(constant)}, where the scores are constant."


def _families(stats: StabilityStatistics) -> Iterator[str]:
    alpha = stats.analysis.alpha
    rows = [row for i, row in enumerate(stats.subtasks) if not stats.shared or stats.shared[i][i] is not None]
    if len(rows) < 2:
        return
    families = [family for family in stats.families if any(row.name in family.members for row in rows)]
    who = "the subtasks" if len(rows) == len(stats.subtasks) else f"the {len(rows)} subtasks that can be compared"
    text = f"By their scores, at α = {alpha:g} {who} form {counted(len(families), 'family', 'families')}"
    supports = [family.support for family in families if family.support is not None]
    noisy = ceilings_below(stats, alpha)
    if noisy and not stats.shared and len(families) > 1:
        yield (
            f"{text}, but α is above the noise ceiling of {counted(len(noisy), 'subtask')}, "
            "so noise alone would set those apart."
        )
    elif supports:
        which = "it" if len(families) == 1 else "the least certain"
        yield f"{text}; {which} recurs in {min(supports):.0%} of resamples."
    else:
        yield f"{text}; there are too few blocks to say how certain that is."


def _epsilon(stats: StabilityStatistics) -> Iterator[str]:
    lowest = stats.infimum
    if lowest and lowest.epsilon is not None:
        doubt = "" if lowest.settled else ", though noise could reverse that"
        partitions = counted(len(stats.partitions), "partition")
        yield (
            f"The model {'is' if lowest.stable else 'is not'} ε-stable at ε = {lowest.epsilon:g}{doubt}: "
            f"by Definition 4, the lowest stability over {partitions} is {interval_text(lowest)}."
        )
        size = next(len(partition.cells) for partition in stats.partitions if partition.by == lowest.by)
        yield f"That also pairs each of {size} subtasks with itself, so unrelated scores give {1 / size:.2f} or more."


def _contrast(stats: StabilityStatistics) -> Iterator[str]:
    test = stats.contrast and (stats.contrast.shared or stats.contrast)
    if test is None or test.across.value is None:
        return
    measure = "the likeness of scores" if stats.shared else "similarity"
    within = [f"{group.value:.2f}" for group in (test.within_a, test.within_b) if group.value is not None]
    against = f", against {' and '.join(within)} within a group" if within else ""
    tests = {"the paper's permutation test": test.permutation_p, "block-level": test.block_p, "pooled": test.pooled_p}
    yield (
        f"Between {', '.join(stats.analysis.contrast)} and the rest, {measure} is "
        f"{test.across.value:.2f}{against} ({tests_text(tests) or 'too few blocks for a test'})."
    )


def _accuracy(stats: StabilityStatistics) -> Iterator[str]:
    test = stats.mantel.accuracy
    if test is None:
        return
    figures = f"Mantel r = {test.r:.2f}, {p_text(test.p_value)}"
    if not _is_significant(test):
        yield f"No link between the similarity of scores and the gap in accuracy was found ({figures})."
        return
    rivals = " or ".join(accuracy_confounds(stats))
    caveat = f"but {rivals} could explain that" if rivals else "also with length or noise held fixed"
    yield f"Subtasks with less similar scores differ more in accuracy ({figures}), {caveat}."


def accuracy_confounds(stats: StabilityStatistics) -> list[str]:
    """What, other than the circuits, could have made Mantel's test significant."""
    confounds = [] if _is_significant(stats.mantel.given_length) else ["prompt length"]
    # Subtasks that are both noisier and less accurate give a link with no difference in their scores.
    from scipy.stats import false_discovery_control

    p_values = [p for a, row in enumerate(stats.p_values) for p in row[:a] if p is not None]
    scores_differ = stats.shared or (p_values and false_discovery_control(p_values).min() <= LEVEL)
    if not (scores_differ and _is_significant(stats.mantel.given_ceiling)):
        confounds.append("unequal noise")
    return confounds


def _is_significant(test: Mantel | None) -> bool:
    return test is not None and test.p_value < LEVEL


def _core(stats: StabilityStatistics) -> Iterator[str]:
    if stats.core:
        edges = counted(len(stats.core.edges), "edge is", "edges are")
        signs = "" if stats.shared else ", with the same sign"  # Fisher scores are never negative
        yield f"{edges} among the top {stats.core.top} of every subtask{signs}."


OVERLAP = "Subtasks have prompts in common"
"""A note that starts with this is repeated among the findings."""

REMEDY = (
    "To get one, score them with the same `--blocks` and their common rows in the same order, or with as many blocks "
    "as examples, or on rows that they do not share."
)

_FEW_BLOCKS = {
    1: "One block only in {}: that gives no noise ceiling, interval or test, and stability has no interval.",
    2: "Two blocks only in {}: that gives wide intervals and no test.",
    3: "Three blocks only in {}: tests are weak, and p is at least 0.1 between two such subtasks.",
}


def sample_notes(subtasks: Subtasks, similarity: Similarities) -> Iterator[str]:
    """What cannot be measured on these subtasks."""
    names = [subtask.name for subtask in subtasks]
    if len(subtasks) == 1:
        yield "There is one subtask, so there is no pair to compare and no stability."
    if constant := [name for name, defined in zip(names, similarity.defined, strict=True) if not defined]:
        yield (
            f"Scores are constant over the edges in {listed(constant)}. Such a subtask has no similarity, and "
            "stability leaves it out."
        )
    overlapping = {f"{names[a]} and {names[b]}": pair.value for (a, b), pair in similarity.overlapping.items()}
    if pairs := [pair for pair, value in overlapping.items() if value is not None]:
        yield (
            f"{OVERLAP} in {listed(pairs)}. Their common noise would look like similarity, so each such pair is "
            "compared on blocks that share none, and so on fewer examples."
        )
    if pairs := [pair for pair, value in overlapping.items() if value is None]:
        yield f"{OVERLAP} in {listed(pairs)}, in blocks that cannot be separated, so there is no figure. {REMEDY}"
    for count, note in _FEW_BLOCKS.items():
        if few := [s.name for s in subtasks if len(s.blocks.counts) == count]:
            yield note.format(listed(few)) + " A useful test needs at least four blocks, and so four examples."
    if partly := [s.name for s in subtasks if s.name not in constant and drop_constant_blocks(s.blocks).n < s.blocks.n]:
        yield f"Some blocks have constant scores in {listed(partly)}, and the tests leave those blocks out."


def figure_notes(stats: StabilityStatistics) -> list[str]:
    """What the figures of a study cannot show."""
    if stats.stability.value is None:
        return []
    return [*_noise_notes(stats), *floor_notes(stats), *measure_notes(stats.analysis), *_missing_figure_notes(stats)]


def ceilings_below(stats: StabilityStatistics, threshold: float) -> list[str]:
    return [row.name for row in stats.subtasks if row.ceiling is not None and row.ceiling < threshold]


def _noise_notes(stats: StabilityStatistics) -> Iterator[str]:
    noisy = ceilings_below(stats, stats.analysis.alpha)
    if noisy and not stats.shared:  # by `shared`, two samples of one subtask are at 1
        yield (
            f"α = {stats.analysis.alpha:g} is above the noise ceiling of {listed(noisy)}. A second sample of "
            "such a subtask would fall outside its own family, so the families may be noise."
        )
    if low := ceilings_below(stats, LOW_CEILING):
        yield (
            f"The noise ceiling is under {LOW_CEILING} in {listed(low)}. Where a pair's ceiling is that low, "
            "its corrected similarity is withheld."
        )


def floor_notes(stats: StabilityStatistics) -> Iterator[str]:
    if not (stats.shared and stats.floor):
        return
    if names := [row.name for i, row in enumerate(stats.subtasks) if row.blocks > 1 and stats.shared[i][i] is None]:
        yield (
            f"In {listed(names)}, the scores cannot be told from those of {stats.floor.name}, so they have no "
            "likeness to others. Use more examples, or give `--floor` a text that is less like the task."
        )


def measure_notes(analysis: AnalysisSettings) -> Iterator[str]:
    if analysis.similarity in ("spearman-abs", "top-k"):
        yield (
            f"{analysis.similarity} ignores signs and is high even for unrelated tasks, because some "
            "edges are large in any task. Judge it against an unrelated task or random weights."
        )
    elif analysis.similarity != "spearman":
        yield f"Similarity here is {analysis.similarity}, not the paper's Spearman's ρ."


def _missing_figure_notes(stats: StabilityStatistics) -> Iterator[str]:
    for label in stats.analysis.pool_by:
        if all(partition.by != label for partition in stats.partitions):
            yield f"Pooling by {label} joins all the subtasks or none of them, so it adds no partition."
    if stats.analysis.contrast and stats.contrast is None:
        yield "There is no contrast: one of its two sides has no subtask with scores."
    if stats.tsne is None:
        yield "There is no t-SNE map: at perplexity 3 it needs four subtasks, not all the same, and every similarity."
    if not stats.fits:
        yield (
            "There is no decay fit: it needs a family of five subtasks whose accuracies vary and whose "
            "whole-number labels have four different sums."
        )
    if stats.mantel.accuracy is None:
        yield "There is no Mantel test: it needs four subtasks whose accuracies and similarities vary."
    elif stats.mantel.given_length is None:
        yield "There is no partial Mantel test: prompt length leaves no variation to explain."
    if stats.pairs.total > len(stats.differences):
        yield f"Differences are listed for the {len(stats.differences)} most different of {stats.pairs.total:,} pairs."


MOST_LISTED = 6

_ONLY_SCORES = (
    "This compares scores, which also follow how the prompts look. Only the knockouts of `stability` test whether the "
    "circuit is the same."
)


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
