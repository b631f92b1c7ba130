"""How alike the scores of a study's subtasks are, in plain sentences.

Scores follow how prompts look, so these sentences speak of scores and never of circuits. A *note* says why a figure is
missing, or should not be taken at face value.
"""

from collections.abc import Iterator, Sequence
from statistics import median

from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.results import AnalysisSettings, Mantel, StabilityStatistics
from edgewise.stats.similarity import LOW_CEILING
from edgewise.stats.summary import Sampling
from edgewise.text import and_list, beside, counted, listed

REMEDY = (
    "To get one, score them with the same `--blocks` and their common rows in the same order, or with as many blocks "
    "as examples, or on rows that they do not share."
)
_FEW_BLOCKS = {
    1: "One block only in {}: that gives no noise ceiling, interval or test, and stability has no interval.",
    2: "Two blocks only in {}: that gives wide intervals and no test.",
    3: "Three blocks only in {}: tests are weak, and p is at least 0.1 between two such subtasks.",
}


def similarity_findings(stats: StabilityStatistics, sampling: Sampling) -> Iterator[str]:
    """Of a study that has a stability. Those that were asked for lead, and so do the main ones if no verdict does."""
    main = [*_overlap_notes(sampling), *floor_notes(stats), *_shared(stats), _stability(stats)]
    main += [*measure_notes(stats.analysis), *ceiling_findings(stats)]
    yield from main if stats.knockouts is None else beside("similarity", *main)
    yield from _constant_subtasks(stats)
    yield from beside("families", *_families(stats))
    yield from _epsilon(stats)
    yield from _contrast(stats)
    yield from beside("accuracy-gap", *_accuracy(stats))
    yield from beside("Top edges", *_core(stats))


def interval_text(figure: Interval) -> str:
    if figure.low is None or figure.high is None:
        return f"{figure.value:.2f} (too few blocks for an interval)"
    digits = 2 if figure.high - figure.low > 0.02 else 3
    return f"{figure.value:.{digits}f} (95% interval {figure.low:.{digits}f} to {figure.high:.{digits}f})"


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def tests_text(p_values: dict[str, float | None]) -> str:
    return "; ".join(f"{test} {p_text(p)}" for test, p in p_values.items() if p is not None)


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


def ceiling_findings(stats: StabilityStatistics) -> Iterator[str]:
    if ceilings := [row.ceiling for row in stats.subtasks if row.ceiling is not None]:
        least, most = f"{min(ceilings):.2f}", f"{max(ceilings):.2f}"
        extremes = f" (from {least} to {most})" if least != most else ""
        yield (
            "The noise ceiling, a subtask's similarity to a fresh sample of itself, is about "
            f"{median(ceilings):.2f}{extremes}."
        )


def _constant_subtasks(stats: StabilityStatistics) -> Iterator[str]:
    if constant := [name for i, name in enumerate(stats.names) if stats.similarity[i][i] is None]:
        yield f"Stability leaves out {listed(constant)}, where the scores are constant."


def _families(stats: StabilityStatistics) -> Iterator[str]:
    alpha, like_floor = stats.analysis.alpha, stats.measure.like_floor
    rows = [row for row in stats.subtasks if row not in like_floor]
    if len(rows) < 2:
        return
    families = [family for family in stats.families if any(row.name in family.members for row in rows)]
    who = "the subtasks" if len(rows) == len(stats.subtasks) else f"the {len(rows)} subtasks that can be compared"
    text = f"By their scores, at α = {alpha:g} {who} form {counted(len(families), 'family', 'families')}"
    supports = [family.support for family in families if family.support is not None]
    noisy = _below(stats.names, stats.measure.ceilings, alpha)
    if noisy and len(families) > 1:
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
        size = next(len(partition.cells) for partition in stats.partitions if partition.by == lowest.by)
        yield (
            f"The model {'is' if lowest.stable else 'is not'} ε-stable at ε = {lowest.epsilon:g}{doubt}: "
            f"by Definition 4, the lowest stability over {partitions} is {interval_text(lowest)}. "
            f"That also pairs each of {size} subtasks with itself, so unrelated scores give {1 / size:.2f} or more."
        )


def _contrast(stats: StabilityStatistics) -> Iterator[str]:
    test = stats.measure.contrast
    if test is None or test.across.value is None:
        return
    within = [f"{group.value:.2f}" for group in (test.within_a, test.within_b) if group.value is not None]
    against = f", against {' and '.join(within)} within a group" if within else ""
    tests = {"the paper's permutation test": test.permutation_p, "block-level": test.block_p, "pooled": test.pooled_p}
    yield (
        f"Between {', '.join(stats.analysis.contrast)} and the rest, {stats.measure.phrase} is "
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
    scores_differ = stats.measure.is_corrected or (p_values and false_discovery_control(p_values).min() <= LEVEL)
    if not (scores_differ and _is_significant(stats.mantel.given_ceiling)):
        confounds.append("unequal noise")
    return confounds


def _is_significant(test: Mantel | None) -> bool:
    return test is not None and test.p_value < LEVEL


def _core(stats: StabilityStatistics) -> Iterator[str]:
    if stats.core:
        edges = counted(len(stats.core.edges), "edge is", "edges are")
        signs = ", with the same sign" if stats.measure.has_signs else ""
        yield f"{edges} among the top {stats.core.top} of every subtask{signs}."


def stability_notes(stats: StabilityStatistics, sampling: Sampling) -> list[str]:
    """What cannot be measured on a study's subtasks, and then what its figures cannot show."""
    notes = list(sample_notes(sampling))
    if stats.stability.value is not None:
        notes += [
            *_noise_notes(stats),
            *floor_notes(stats),
            *measure_notes(stats.analysis),
            *_missing_figure_notes(stats),
        ]
    return notes


def sample_notes(sampling: Sampling) -> Iterator[str]:
    if len(sampling.blocks) == 1:
        yield "There is one subtask, so there is no pair to compare. In a table, a column named subtask gives more."
    if sampling.constant:
        yield (
            f"Scores are constant over the edges in {listed(sampling.constant)}. Such a subtask has no similarity, and "
            "stability leaves it out."
        )
    yield from _overlap_notes(sampling)
    for count, note in _FEW_BLOCKS.items():
        if few := [name for name, blocks in sampling.blocks.items() if blocks == count]:
            yield note.format(listed(few)) + " A useful test needs at least four blocks, and so four examples."
    if partly := sampling.partly_constant:
        yield f"Some blocks have constant scores in {listed(partly)}, and the tests leave those blocks out."


def _overlap_notes(sampling: Sampling) -> Iterator[str]:
    if pairs := [and_list(pair) for pair, has_figure in sampling.overlapping.items() if has_figure]:
        yield (
            f"Subtasks have prompts in common in {listed(pairs)}. Their common noise would look like similarity, so "
            "each such pair is compared on blocks that share none, and so on fewer examples."
        )
    if pairs := [and_list(pair) for pair, has_figure in sampling.overlapping.items() if not has_figure]:
        yield (
            f"Subtasks have prompts in common in {listed(pairs)}, in blocks that cannot be separated, so there is no "
            f"figure. {REMEDY}"
        )


def _below(names: Sequence[str], ceilings: Sequence[float | None], threshold: float) -> list[str]:
    return [name for name, ceiling in zip(names, ceilings, strict=True) if ceiling is not None and ceiling < threshold]


def _noise_notes(stats: StabilityStatistics) -> Iterator[str]:
    if noisy := _below(stats.names, stats.measure.ceilings, stats.analysis.alpha):
        yield (
            f"α = {stats.analysis.alpha:g} is above the noise ceiling of {listed(noisy)}. A second sample of "
            "such a subtask would fall outside its own family, so the families may be noise."
        )
    if low := _below(stats.names, stats.raw_measure.ceilings, LOW_CEILING):
        yield (
            f"The noise ceiling is under {LOW_CEILING} in {listed(low)}. Where a pair's ceiling is that low, "
            "its corrected similarity is withheld."
        )


def floor_notes(stats: StabilityStatistics) -> Iterator[str]:
    if stats.floor and (names := [row.name for row in stats.measure.like_floor if row.blocks > 1]):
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
