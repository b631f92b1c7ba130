"""What one run found, in plain sentences, and the notices on its examples."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from edgewise.circuits.soft import helping_sign
from edgewise.options.groups import ScoringOptions, has_direction
from edgewise.stats.accuracy import only_forced_shows_skill, wilson
from edgewise.stats.estimates import Estimate
from edgewise.stats.results import CircuitOutline, SubtaskRow
from edgewise.store.scores import SubtaskResult
from edgewise.store.summaries import RunArguments, ScoringSummary, WholeTask
from edgewise.text import counted, listed

if TYPE_CHECKING:
    pass


_LOW_ACCURACY = 0.1
_SHOWN = 30  # characters of a reply
WHY_LEFT_OUT = {
    "identical": "the two inputs are the same tokens",
    "unequal": "the two prompts differ in length",
    "undecided": "no token tells the answer from the wrong one",
    "filtered": "only correct, or only wrong, answers are scored",
}


def largest_edge(arguments: RunArguments, drawn: CircuitOutline, score: Estimate | None) -> str:
    """The headline of `circuit`. `score` is that of the largest edge, or None if every edge scores 0."""
    if score is None:
        if arguments.edges:
            return "Every chosen edge scores 0: ablating it leaves the metric as it was."
        return (
            "Every edge scores 0, so there is no circuit. Check that the corruption changes what the model predicts, "
            "and that the metric depends on that."
        )
    largest, sign = drawn.top_edges[0], helping_sign(arguments.metric)
    ends = sorted(sign * end for end in (score.low, score.high) if end is not None)
    interval = " (95% interval {:.3g} to {:.3g})".format(*ends) if ends else ""
    return f"The edge with the largest score is {largest.edge}, at {sign * (largest.score or 0):.3g}{interval}."


def circuit_findings(scored: ScoringSummary, n_edges: int, whole: WholeTask, responses: float | None) -> Iterator[str]:
    """`responses` is how many independent ones the accuracy is worth."""
    method, metric = scored.arguments.method, scored.arguments.metric
    yield (
        f"Scored {counted(n_edges, 'edge')} on {counted(scored.n, 'example')}, "
        f"by {method} under {metric}. {sign_sentence(method, metric)}"
    )
    if whole.accuracy is not None:
        accuracy, forced = wilson(whole.accuracy, responses), whole.forced_accuracy
        figure = f"{accuracy.value:.0%} (95% interval {accuracy.low:.0%} to {accuracy.high:.0%})"
        prefers = "" if forced is None else f" It prefers the answer to the wrong answer in {forced:.0%} of examples."
        yield f"The model's accuracy is {figure}.{prefers}"
    if whole.ceiling is not None:
        yield f"Scores from as many fresh examples would rank the edges alike to about ρ = {whole.ceiling:.2f}."


def sign_sentence(method: str, metric: str) -> str:
    """How to read the sign of a score in findings and figures."""
    if not has_direction(method, metric):
        return "A score says how far an edge moves the prediction, whether toward the answer or away from it."
    if helping_sign(metric) > 0:
        return "An edge that helps scores above zero."
    return "An edge that helps is shown above zero, by how far the metric falls. Stored scores have the other sign."


def forced_findings(subtasks: Sequence[SubtaskRow]) -> Iterator[str]:
    """Where accuracy alone would say that the model cannot do a subtask."""
    if rows := [row for row in subtasks if only_forced_shows_skill(row.accuracy, row.forced_accuracy)]:
        least, most = min(row.forced_accuracy or 0 for row in rows), max(row.accuracy or 0 for row in rows)
        yield (
            f"In {listed([row.name for row in rows])}, the model prefers the answer to the wrong answer in at least "
            f"{least:.0%} of examples, though its own reply is the answer in at most {most:.0%}."
        )


def joined_blocks(subtasks: Sequence[str]) -> Iterator[str]:
    """In these subtasks, blocks that share a prompt were joined, so that no example counts twice."""
    if subtasks:
        yield (
            f"In {listed(subtasks)}, stored blocks have prompts in common, so they are counted as one. To keep more "
            "blocks, repeat the run's command."
        )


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
