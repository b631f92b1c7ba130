"""A run's sentences: findings about its method and the interventions that tested it, and notices on its examples."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from edgewise.options.groups import ScoringOptions
from edgewise.stats.grades import only_forced_shows_skill
from edgewise.store.evaluations import CircuitFaithfulness
from edgewise.store.scores import SubtaskResult
from edgewise.store.summaries import CircuitSummary, RunSummary, StabilitySummary
from edgewise.text import counted, listed

FAITHFUL = 0.9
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


def verification_findings(summary: RunSummary) -> Iterator[str]:
    if not (checks := summary.verification):
        return
    has_signs_removed = checks[0].by_magnitude and summary.arguments.method != "fisher"
    compared = "estimates' magnitudes" if has_signs_removed else "estimates"
    for kind, agreements in ("top", [check.top for check in checks]), ("random", [check.random for check in checks]):
        if known := [agreement.spearman for agreement in agreements if agreement.spearman is not None]:
            over = f" (the median over {len(known)} subtasks)" if len(known) > 1 else ""
            yield (
                f"On {agreements[0].edges} {kind} edges, the {compared} agree with exact patching at "
                f"ρ = {median(known):.2f}{over}."
            )


def transfer_findings(summary: RunSummary) -> Iterator[str]:
    if not (transfer := summary.transfer):
        return
    yield from transfer.notices or ()
    known = [(a == b, x) for a, row in enumerate(transfer.faithfulness) for b, x in enumerate(row) if x is not None]
    on_own, on_others = [x for is_own, x in known if is_own], [x for is_own, x in known if not is_own]
    if on_own and on_others:
        yield (
            f"On fresh examples, a subtask's top {transfer.top:,} edges have a mean faithfulness of "
            f"{fmean(on_own):.2f} on that subtask and {fmean(on_others):.2f} on the others."
        )
        if fmean(on_own) < 0.25:
            yield "Circuits this small do too little of their own work to say much about transfer. Raise `--top`."


def curve_findings(summary: RunSummary) -> Iterator[str]:
    for curve in summary.curves or ():
        if curve.cpr is None:  # the whole model and the empty circuit score the same
            continue
        whose = "" if curve.subtask is None else f" of {curve.subtask}"
        examples = f"On {'fresh' if curve.fresh else 'the scored'} examples{whose}"
        if curve.metric_name != summary.arguments.metric:
            examples += f", judged by {curve.metric_name} with edges scored under {summary.arguments.metric}"
        faithful = [
            (circuit, ranking, [x for x in point.absolute.random or () if x is not None])
            for point in curve.curve[:-1]
            for circuit, ranking in ((point.absolute, "the size of their scores"), (point.signed, "how much they help"))
            if (circuit.faithfulness or 0) >= FAITHFUL
        ]
        if not faithful:
            yield f"{examples}, no circuit of up to half the edges reaches a faithfulness of {FAITHFUL}."
            continue
        smallest, ranking, random = faithful[0]
        error = "" if smallest.error is None else f" ± {smallest.error:.2f}"
        rivals = f", against at most {max(random):.2f} for random circuits" if random else ""
        yield (
            f"{examples}, the smallest circuit tried that reaches a faithfulness of {FAITHFUL} has "
            f"{smallest.edges:,} edges, chosen by {ranking}: {smallest.faithfulness:.2f}{error}{rivals}."
        )


def disagreement_finding(result: CircuitFaithfulness, higher: str, lower: str, knockout: bool) -> str:
    assert result.subtasks
    high, low = (f"{result.subtasks[name].faithfulness:z.2f} on {name}" for name in (higher, lower))
    subject = "Knocking the circuit out leaves" if knockout else "The circuit has"
    return (
        f"The subtasks disagree, so read each one's figure and not the whole task's. {subject} a faithfulness of "
        f"{high}, but {low}."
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
