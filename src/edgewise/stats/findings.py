"""What a stability study found, and what it could not tell, in a few plain sentences."""

from collections.abc import Iterator
from statistics import median

from edgewise.stats.estimates import LEVEL, Interval
from edgewise.stats.notes import OVERLAP, ceilings_below, floor_notes, measure_notes
from edgewise.stats.results import Mantel, RunRow, StabilityStatistics, SubtaskRow
from edgewise.stats.verdict_findings import headline, verdict_findings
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
