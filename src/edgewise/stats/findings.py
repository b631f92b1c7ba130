"""What a stability study found, and what it could not tell, in a few plain sentences."""

import math
from collections.abc import Iterator
from itertools import combinations
from statistics import median

import numpy as np

from edgewise.sentences import MOST_NAMES, and_list, counted, listed
from edgewise.stats.notes import OVERLAP, ceilings_below, floor_notes, measure_notes
from edgewise.stats.permutation_test import FEWEST_BLOCKS
from edgewise.stats.results import Interval, Mantel, RunRow, StabilityStatistics, SubtaskRow
from edgewise.stats.settings import LEVEL

LENGTH_RATIO = 1.25
"""Where one subtask's prompts are this many times as long as another's, length could explain a difference."""


def findings(stats: StabilityStatistics) -> list[str]:
    if stats.stability.value is None:
        return [*stats.notes, *_ceilings(stats)]
    return [
        _headline(stats),
        *(note for note in stats.notes if note.startswith(OVERLAP)),
        *_prompt_lengths(stats),
        *floor_notes(stats),
        *_shared(stats),
        _stability(stats),
        *measure_notes(stats.analysis),
        *_ceilings(stats),
        *_verdict_counts(stats),
        *_extreme_subtasks(stats),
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


def _headline(stats: StabilityStatistics) -> str:
    """Whether the model uses one circuit, in words that need no glossary."""
    pairs, count, threshold = stats.pairs, len(stats.subtasks), f"{1 - stats.analysis.margin:.0%}"
    fewest, most = min(row.n for row in stats.subtasks), max(row.n for row in stats.subtasks)
    examples = counted(most, "example") if fewest == most else f"{fewest:,} to {most:,} examples"
    confidence, basis = f"with {1 - LEVEL:.0%} confidence", f"from {examples} of each subtask"
    alike = f"are at least {threshold} as similar as two samples of the same subtask"
    differ, differs = "differ by more than noise", "differs by more than noise"
    if stats.shared:
        alike = f"have at least {threshold} of their circuit in common"
        differ = f"have less than {threshold} of their circuit in common"
        differs = f"has less than {threshold} of its circuit in common"
    if pairs.alike == pairs.total:
        which, they = ("both", "they") if count == 2 else (f"all {count}", "every two of them")
        return f"The model uses one circuit for {which} subtasks: {they} {alike} ({confidence}, {basis})."
    if pairs.different:
        if pairs.total == 1:
            how = f"{and_list(stats.names)} {differ}"
        elif pairs.different == pairs.total:
            how = f"every two of the {count} subtasks {differ}"
        else:
            how = f"{_outliers(stats)}, and {pairs.different:,} of the {pairs.total:,} pairs of subtasks "
            how += differ if pairs.different > 1 else differs
        return f"The model does not use one circuit: {how} ({confidence}, {basis})."
    cannot_tell = f"It cannot yet be told whether the model uses one circuit, {basis}"
    if not pairs.alike:
        return f"{cannot_tell}: no two subtasks are clearly alike, and no two are clearly different."
    return (
        f"{cannot_tell}: no subtask stands apart, and {pairs.alike:,} of the {pairs.total:,} pairs "
        f"{'are' if pairs.alike > 1 else 'is'} alike {confidence}, but the rest could go either way."
    )


def _outliers(stats: StabilityStatistics) -> str:
    """A few subtasks without which no pair would differ. The one that differs from the most others is taken first."""
    differs = np.array(stats.verdicts) == "different"
    total_similarity = np.nansum(np.array(stats.deciding_matrix, dtype=float), axis=1)
    names = []
    while differs.any():
        index = np.lexsort((total_similarity, -differs.sum(axis=1)))[0]
        differs[index] = differs[:, index] = False
        names.append(stats.subtasks[index].name)
    if len(names) > MOST_NAMES:
        return f"{and_list(names[:MOST_NAMES])} stand apart the most"
    return f"{and_list(names)} {'stands' if len(names) == 1 else 'stand'} apart"


def _prompt_lengths(stats: StabilityStatistics) -> Iterator[str]:
    if not (stats.pairs.different or stats.shared):
        return
    verdict, kind = ("different", "pairs that differ") if stats.pairs.different else ("too noisy", "undecided pairs")
    pairs = [
        sorted((a, b), key=lambda row: row.prompt_tokens)
        for (i, a), (j, b) in combinations(enumerate(stats.subtasks), 2)
        if stats.verdicts[i][j] == verdict
    ]
    if unequal := [pair for pair in pairs if unequal_lengths(*pair)]:
        widest = max(unequal, key=lambda pair: pair[1].prompt_tokens - pair[0].prompt_tokens)
        where = "" if len(pairs) == 1 else f" in {len(unequal):,} of the {len(pairs):,} {kind}"
        yield f"Prompt length could explain the difference{where}: {unequal_lengths(*widest)}."


def _shared(stats: StabilityStatistics) -> Iterator[str]:
    if not (stats.floor and stats.mean_shared) or stats.mean_shared.value is None:
        return
    yield (
        f"Two subtasks share {interval_text(stats.mean_shared)} of their circuit on average, where 0 is no more than "
        f"the model uses for {stats.floor.name}, and 1 is as much as two samples of one subtask."
    )
    pairs = np.transpose(np.triu_indices(len(stats.subtasks), 1))
    a, b = pairs[np.nanargmin(np.array(stats.shared, dtype=float)[*pairs.T])]
    least = stats.shared_of(a, b)
    if least and len(pairs) > 1:
        yield f"{stats.names[a]} and {stats.names[b]} share the least: {interval_text(least)}."


def _stability(stats: StabilityStatistics) -> str:
    text = f"Stability over {len(stats.subtasks)} subtasks is {interval_text(stats.stability)}."
    if stats.floor and any(value is not None for value in stats.floor.similarity):
        typical = median(value for value in stats.floor.similarity if value is not None)
        text += f" That is the raw measure, by which even a subtask and {stats.floor.name} reach about {typical:.2f}."
        text += " The share in common takes that floor out, so go by it."
    return text


def _ceilings(stats: StabilityStatistics) -> Iterator[str]:
    if ceilings := [row.ceiling for row in stats.subtasks if row.ceiling is not None]:
        extremes = f" (from {min(ceilings):.2f} to {max(ceilings):.2f})" if len(ceilings) > 1 else ""
        yield (
            "The noise ceiling, a subtask's similarity to a fresh sample of itself, is about "
            f"{median(ceilings):.2f}{extremes}."
        )


def _verdict_counts(stats: StabilityStatistics) -> Iterator[str]:
    pairs = stats.pairs
    untested = "untested" if stats.shared or stats.overlapping else "untested, for too few blocks or constant scores"
    counts = {"different": pairs.different, "alike": pairs.alike, "too noisy to say": pairs.too_noisy}
    parts = [f"{counted(n, 'is', 'are')} {text}" for text, n in (counts | {untested: pairs.untested}).items() if n]
    yield f"Of {counted(pairs.total, 'pair')} of subtasks, {', '.join(parts)}."
    blocks = min(row.blocks for row in stats.subtasks)
    smallest_p = 2 / math.comb(2 * blocks, blocks)
    if pairs.too_noisy and not stats.shared and smallest_p > LEVEL / pairs.total:
        yield (
            f"With only {counted(blocks, 'block')} in a subtask, even a large difference can be missed. "
            "Use 10 or more examples, and as many blocks."
        )
    elif pairs.untested and blocks < FEWEST_BLOCKS:
        yield f"A verdict takes {FEWEST_BLOCKS} independent blocks in each subtask. Use 10 or more examples."
    elif pairs.n_needed:
        yield f"Roughly {pairs.n_needed:,} examples per subtask would settle a typical pair that is too noisy."


def _extreme_subtasks(stats: StabilityStatistics) -> Iterator[str]:
    if constant := [name for i, name in enumerate(stats.names) if stats.similarity[i][i] is None]:
        yield f"Stability leaves out {listed(constant)}, where the scores are constant."
    if stats.pairs.different and stats.differences and stats.differences[0].edges:
        pair = stats.differences[0]
        similarity = stats.deciding_matrix[stats.names.index(pair.a)][stats.names.index(pair.b)]
        yield (
            f"Of the pairs that differ, {pair.a} and {pair.b} are the least similar ({similarity:.2f}). "
            f"They differ most at the edge {pair.edges[0].name}."
        )


def _families(stats: StabilityStatistics) -> Iterator[str]:
    alpha, threshold = stats.analysis.alpha, 1 - stats.analysis.margin
    rows = [row for i, row in enumerate(stats.subtasks) if not stats.shared or stats.shared[i][i] is not None]
    if len(rows) < 2:
        return
    families = [family for family in stats.families if any(row.name in family.members for row in rows)]
    who = "the subtasks" if len(rows) == len(stats.subtasks) else f"the {len(rows)} subtasks that can be compared"
    text = f"At α = {alpha:g} {who} form {counted(len(families), 'family', 'families')}"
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
    inside = (pair for family in families for pair in combinations(map(stats.names.index, family.members), 2))
    if stats.shared and alpha < threshold and any(stats.verdicts[a][b] == "different" for a, b in inside):
        yield f"Some subtasks of one family differ: a family must share {alpha:g}, but an alike pair {threshold:g}."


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
        yield f"That also pairs each of {size} subtasks with itself, so unrelated circuits give {1 / size:.2f} or more."


def _contrast(stats: StabilityStatistics) -> Iterator[str]:
    test = stats.contrast and (stats.contrast.shared or stats.contrast)
    if test is None or test.across.value is None:
        return
    measure = "the share in common" if stats.shared else "similarity"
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
        yield f"No link between circuit distance and the gap in accuracy was found ({figures})."
        return
    rivals = " or ".join(accuracy_confounds(stats))
    caveat = f"but {rivals} could explain that" if rivals else "also with length or noise held fixed"
    yield f"Subtasks with less similar circuits differ more in accuracy ({figures}), {caveat}."


def accuracy_confounds(stats: StabilityStatistics) -> list[str]:
    """What, other than the circuits, could have made Mantel's test significant."""
    confounds = [] if _is_significant(stats.mantel.given_length) else ["prompt length"]
    # Subtasks that are both noisier and less accurate give a link with no difference in circuit.
    circuits_differ = stats.shared or stats.pairs.different  # Fisher scores tell even alike subtasks apart
    if not (circuits_differ and _is_significant(stats.mantel.given_ceiling)):
        confounds.append("unequal noise")
    return confounds


def _is_significant(test: Mantel | None) -> bool:
    return test is not None and test.p_value < LEVEL


def _core(stats: StabilityStatistics) -> Iterator[str]:
    if stats.core:
        edges = counted(len(stats.core.edges), "edge is", "edges are")
        signs = "" if stats.shared else ", with the same sign"  # Fisher scores are never negative
        yield f"{edges} among the top {stats.core.top} of every subtask{signs}."
