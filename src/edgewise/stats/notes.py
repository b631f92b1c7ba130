"""Notes, which say why a figure is missing or should not be taken at face value."""

from collections.abc import Iterator

from edgewise.stats.results import AnalysisSettings, StabilityStatistics
from edgewise.stats.score_verdicts import LOW_CEILING
from edgewise.stats.similarity import Similarities
from edgewise.stats.subtasks import Subtasks, drop_constant_blocks
from edgewise.text import listed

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
