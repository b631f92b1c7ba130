"""What one run found, in plain sentences, and the notices on its examples."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from edgewise.options.groups import ScoringOptions
from edgewise.stats.accuracy import only_forced_shows_skill
from edgewise.stats.top_edges import PositionStatistics
from edgewise.store.scores import SubtaskResult
from edgewise.store.summaries import CircuitSummary, StabilitySummary
from edgewise.text import counted, listed

_LOW_ACCURACY = 0.1
_SHOWN = 30  # characters of a reply
WHY_LEFT_OUT = {
    "identical": "the two inputs are the same tokens",
    "unequal": "the two prompts differ in length",
    "undecided": "no token tells the answer from the wrong one",
    "filtered": "only correct, or only wrong, answers are scored",
}


def method_findings(summary: CircuitSummary | StabilitySummary) -> Iterator[str]:
    if summary.refined_edges:
        edges = counted(summary.refined_edges, "edge")
        checked = ", and a check of the top edges includes them" if summary.verification else ""
        yield f"The scores of {edges}, the largest, come from exact patching{checked}."


def example_notices(results: Sequence[SubtaskResult], options: ScoringOptions) -> Iterator[str]:
    records = [result.record for result in results]
    left_out = sum((Counter(record.left_out) for record in records), Counter[str]())
    resized, merged = (sum(record.count_examples(flag) for record in records) for flag in ("resized", "merged"))
    yield from pair_notices(sum(record.drawn for record in records), left_out, resized, merged)
    if empty := [result.name for result in results if not result.blocks.n]:
        yield f"No example is left to score in {listed(empty)}."
    yield from _few_distinct_prompts(results)
    responses = [response for record in records for response in record.responses]
    if unanswered := sum(response.extracted is None for response in responses):
        total = counted(len(responses), "response")
        yield f"No answer was found in {unanswered:,} of {total}; those count as wrong."
    lengths = [len(pair.answer) for record in records for pair in record.pairs]
    if options.is_own_response and lengths and fmean(lengths) < 5:
        yield (
            f"Responses have {fmean(lengths):.1f} tokens on average. Clean-to-clean patching cannot see a "
            "response's first token, so for a bare answer it measures only what follows the answer."
        )
    if options.ablation == "mean":
        yield "A subtask's blocks share one mean activation, so they are not quite independent."


def low_accuracy_notices(results: Sequence[SubtaskResult], can_force: bool) -> Iterator[str]:
    """A circuit is found whether or not the model does the task, which a reader of the findings would not guess."""
    records = [result.record for result in results]
    failed = [record for record in records if record.accuracy is not None and record.accuracy < _LOW_ACCURACY]
    failed = [record for record in failed if not only_forced_shows_skill(record.accuracy, record.forced_accuracy)]
    if not failed:
        return
    wrong = next(each for each in failed[0].responses if not each.correct)
    names = listed([record.name for record in failed])
    reply, answer = (text[:_SHOWN] + "…" * (len(text) > _SHOWN) for text in (wrong.response, str(wrong.answer)))
    forced = failed[0].forced_accuracy
    hint = "" if forced is None else f" In {failed[0].name}, it prefers the answer to the wrong one in {forced:.0%}."
    if forced is None and can_force:
        hint = " If the answer need only be likelier than a wrong one, give `--forced`."
    yield (
        f"Accuracy is under {_LOW_ACCURACY:.0%} in {names}, so the circuit there may not be one that does the "
        f"task. For example, the model replies {reply!r} where the answer is {answer!r}.{hint}"
    )


def pair_notices(drawn: int, left_out: Mapping[str, int], resized: int, merged: int) -> Iterator[str]:
    """What tokenising did to the examples that were drawn."""
    for reason, count in left_out.items():
        yield f"Left out {count:,} of {counted(drawn, 'example')}, since {WHY_LEFT_OUT[reason]}."
    if resized:
        yield (
            f"In {resized:,} of {counted(drawn, 'pair')} the prompts differ in length. Each runs as it was "
            "written, and their tokens line up by the text that they share."
        )
    if merged:
        yield (
            f"In {merged:,} of {counted(drawn, 'pair')} an answer shares a token with the end of the prompt, "
            "so scoring starts before that token. A space before the answer usually parts them."
        )


def _few_distinct_prompts(results: Sequence[SubtaskResult]) -> Iterator[str]:
    """A function's draws are independent even where they repeat, but then they speak of very few problems."""
    for result in results:
        distinct = len({pair.prompt_tokens[0] for pair in result.record.pairs if not pair.prompts})
        if 0 < distinct <= result.blocks.n / 2:
            yield (
                f"In {result.name!r}, {result.blocks.n:,} examples have only "
                f"{counted(distinct, 'different prompt')}, so its figures speak of no others. "
                "If these are a sample of more, give them as a list, in which each counts once."
            )
            return


def position_findings(positions: PositionStatistics | None, sign: int, has_direction: bool) -> Iterator[str]:
    """`sign` is that of the score of a node that helps."""
    if positions is None:
        return
    whole = np.nan_to_num(np.array(positions.circuits[0].scores, dtype=float)) * sign
    whole[np.array(positions.nodes) == "input"] = 0  # it scores wherever the two prompts differ
    leaders = []
    for column in sorted(np.argsort(-whole.clip(min=0).sum(axis=0), kind="stable")[:3]):
        if nodes := [positions.nodes[row] for row in np.argsort(-whole[:, column])[:3] if whole[row, column] > 0]:
            leaders.append(f"at {positions.names[column]!r}, {', '.join(nodes)}")
    if leaders:
        yield f"By position, the nodes that {'help' if has_direction else 'matter'} most are: {'; '.join(leaders)}."
    if gap := positions.largest_gap:
        yield (
            f"By position, {gap.a!r} and {gap.b!r} differ most: {gap.node} at {gap.position!r} has "
            f"{abs(gap.shares[0]):.1%} of the score in the first, and {abs(gap.shares[1]):.1%} in the second"
            f"{', with the opposite sign' if gap.shares[0] * gap.shares[1] < 0 else ''}."
        )
