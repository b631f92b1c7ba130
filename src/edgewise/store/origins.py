"""Which examples each stored block holds, known by their content, so that the statistics count none of them twice."""

from collections.abc import Hashable
from dataclasses import replace

from edgewise.circuits.blocks import Origin
from edgewise.engine.pairs import Pair
from edgewise.stats.subtasks import SubtaskScores, join_overlapping
from edgewise.store.scores import RunScores


def scores_with_origins(run: RunScores, by_position: bool = False) -> list[SubtaskScores]:
    """Each scored subtask, with blocks that know their examples.

    A run of version 0.1.0 may have rows that share a prompt in several blocks, which are joined here. Such a run may
    also lack its rows' text, and then `by_position` knows a row by its place in a list of this name.
    """
    task, seed, has_common_baseline = run.summary.task, run.arguments.seed, bool(common_corrupted_prompt(run))

    def origin(subtask: str, pair: Pair) -> Origin:
        clean, corrupted = pair.prompt_tokens
        prompts: set[Hashable] = {clean} if has_common_baseline else {clean, corrupted}
        position = task.name, subtask, pair.index
        if pair.is_row:
            return Origin(frozenset([*prompts, *pair.prompts, *([position] if by_position else [])]))
        # A draw is the same under another prompting, where its tokens change, and under another name for the task.
        return Origin(frozenset(prompts), frozenset([(seed, position), (seed, subtask, pair.index, clean)]))

    subtasks = []
    for result in run.scored():
        blocks = result.pairs_by_block()
        origins = [Origin.of_all(origin(result.name, pair) for pair in pairs) for pairs in blocks]
        subtasks.append(replace(result.scores, blocks=join_overlapping(replace(result.blocks, origins=origins))))
    return subtasks


def common_corrupted_prompt(run: RunScores) -> tuple[int, ...] | None:
    """A corrupted prompt that all rows of a list have. It is part of the design, and links no two of them."""
    if not run.summary.task.listed or run.arguments.patching == "clean-to-clean":
        return None
    pairs = (pair for result in run.subtasks for pair in result.record.pairs)
    unpadded = [pair.prompt_tokens[1] for pair in pairs if not pair.was_rewritten]
    return unpadded[0] if len(set(unpadded)) == 1 and len(unpadded) > run.arguments.samples else None
