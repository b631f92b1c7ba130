"""What is found of one circuit, in plain sentences.

First come the findings of `circuit` and the notices on a run's examples. Then comes what interventions showed: a run's
stages after scoring, and the commands `evaluate`, `prune` and `patch`.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from edgewise.circuits.graph import Graph, shape_of
from edgewise.circuits.hard import Selection
from edgewise.circuits.neuron_circuits import WithNeurons
from edgewise.circuits.soft import helping_sign
from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.options.groups import ScoringOptions, has_direction
from edgewise.stats.accuracy import only_forced_shows_skill, wilson
from edgewise.stats.estimates import Estimate, PatchingResult
from edgewise.stats.results import CircuitOutline, SideBySide, SubtaskRow
from edgewise.stats.top_edges import PositionStatistics
from edgewise.store.evaluations import CircuitFaithfulness, Curve, Transfer, Verification
from edgewise.store.scores import SubtaskRecord, SubtaskResult
from edgewise.store.summaries import Interventions, RunArguments, ScoringSummary, WholeTask
from edgewise.text import NOTICES, and_list, beside, counted, listed

_LOW_ACCURACY, _POOR_ACCURACY = 0.1, 0.5
_FEW_LEFT_OUT = 0.1
_SHOWN = 30  # characters of a reply
WHY_LEFT_OUT = {
    "identical": "the two inputs are the same tokens",
    "unequal": "the two prompts differ in length",
    "undecided": "no token tells the answer from the wrong one",
    "filtered": "only correct, or only wrong, answers are scored",
}

FORCED_HINT = " If the answer need only be likelier than a wrong one, give `--forced`."

FAITHFUL = 0.9
_SUBTASK_SLACK = 0.1  # a subtask has few of the unseen examples, so its faithfulness is noisier than the task's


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
    least = 0 if arguments.method == "fisher" else -math.inf  # a Fisher score is a square
    ends = sorted(max(sign * end, least) for end in (score.low, score.high) if end is not None)
    interval = " (95% interval {:.3g} to {:.3g})".format(*ends) if ends else ""
    return f"The edge with the largest score is {largest.edge}, at {sign * (largest.score or 0):.3g}{interval}."


def circuit_findings(whole: WholeTask, responses: float | None) -> Iterator[str]:
    """`responses` is how many independent ones the accuracy is worth."""
    if whole.accuracy is not None:
        accuracy, forced = wilson(whole.accuracy, responses), whole.forced_accuracy
        figure = f"{accuracy.value:.0%} (95% interval {accuracy.low:.0%} to {accuracy.high:.0%})"
        prefers = "" if forced is None else f" It prefers the answer to the wrong answer in {forced:.0%} of examples."
        yield f"The model's accuracy is {figure}.{prefers}"
    if whole.ceiling is not None:
        sentence = f"Scores from as many fresh examples would rank the edges alike to about ρ = {whole.ceiling:.2f}."
        yield from beside("Top edges", sentence)


def what_was_scored(scored: ScoringSummary, n_edges: int) -> str:
    method, metric = scored.arguments.method, scored.arguments.metric
    return (
        f"Scored {counted(n_edges, 'edge')} on {counted(scored.n, 'example')}, "
        f"by {method} under {metric}. {sign_sentence(method, metric)}"
    )


def sign_sentence(method: str, metric: str) -> str:
    """How to read the sign of a score in findings and figures."""
    if not has_direction(method, metric):
        return "A score says how far an edge moves the prediction, whether toward the answer or away from it."
    if helping_sign(metric) > 0:
        return "An edge that helps scores above zero."
    return "An edge that helps is shown above zero, by how far the metric falls. Stored scores have the other sign."


def accuracy_findings(subtasks: Sequence[SubtaskRow]) -> Iterator[str]:
    """The subtasks that the model mostly fails, and those where only its accuracy would say so.

    Those that it hardly ever does have a notice.
    """
    able = [row for row in subtasks if only_forced_shows_skill(row.accuracy, row.forced_accuracy)]
    poor = [row for row in subtasks if _LOW_ACCURACY <= (row.accuracy or 0) < _POOR_ACCURACY and row not in able]
    if poor:
        names = listed([f"{row.name} ({row.accuracy:.0%})" for row in sorted(poor, key=lambda row: row.accuracy or 0)])
        yield f"Accuracy is low in {names}, so the circuit there may not be one that does the task."
    if able:
        least, most = min(row.forced_accuracy or 0 for row in able), max(row.accuracy or 0 for row in able)
        at_least, at_most = ("at least ", "at most ") if len(able) > 1 else ("", "only ")
        own = f"is the answer in {at_most}{most:.0%}" if most else "is never the answer"
        yield (
            f"In {listed([row.name for row in able])}, the model prefers the answer to the wrong answer in "
            f"{at_least}{least:.0%} of examples, though its own reply {own}."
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
    if alike := [record.name for record in records if _mostly_keep_their_answer(record.pairs)]:
        yield (
            f"In {listed(alike)}, the model mostly gives a prompt and its corrupted prompt the same answer, so the "
            "circuit there may not be one that chooses an answer. End each prompt where the answers start to differ."
        )
    if spaces := [record.name for record in records if _mostly_score_a_space(record)]:
        yield (
            f"In {listed(spaces)}, the model's next token is mostly a space, so its scores say little about the answer "
            "that follows. Give the rows answers."
        )
    responses = [response for record in records for response in record.graded]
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
        yield from beside(NOTICES, "A subtask's blocks share one mean activation, so they are not quite independent.")


def _mostly_keep_their_answer(pairs: Sequence[Pair]) -> bool:
    """Rows without answers have no accuracy to show that the model does something with them."""
    return 2 * sum(bool(pair.is_own_answer) and pair.answer == pair.wrong for pair in pairs) > len(pairs)


def _mostly_score_a_space(record: SubtaskRecord) -> bool:
    """For rows that are scored at their next token alone. Their response goes on to the first that is no space."""
    graded = (
        pair.index for pair in record.pairs if UNKNOWN_CLASS in pair.answer and pair.index < len(record.responses)
    )
    return 2 * sum(record.responses[index].tokens > 1 for index in graded) > len(record.responses)


def low_accuracy_notices(results: Sequence[SubtaskResult], can_force: bool) -> Iterator[str]:
    """A circuit is found whether or not the model does the task, which a reader of the findings would not guess."""
    records = [result.record for result in results]
    failed = [record for record in records if record.accuracy is not None and record.accuracy < _LOW_ACCURACY]
    failed = [record for record in failed if not only_forced_shows_skill(record.accuracy, record.forced_accuracy)]
    if not failed:
        return
    wrong = next(each for each in failed[0].graded if not each.correct)
    where = f" in {listed([record.name for record in failed])}" if records[1:] else ""
    reply, answer = (text[:_SHOWN] + "…" * (len(text) > _SHOWN) for text in (wrong.response, str(wrong.answer)))
    forced = failed[0].forced_accuracy
    subject = f"In {failed[0].name}, it" if where else "It"
    hint = "" if forced is None else f" {subject} prefers the answer to the wrong one in {forced:.0%}."
    if forced is None and can_force:
        hint = FORCED_HINT
    yield (
        f"Accuracy is under {_LOW_ACCURACY:.0%}{where}, so the circuit{' there' * bool(where)} may not be one that "
        f"does the task. For example, the model replies {reply!r} where the answer is {answer!r}.{hint}"
    )


def pair_notices(drawn: int, left_out: Mapping[str, int], resized: int, merged: int) -> Iterator[str]:
    """What tokenising did to the examples that were drawn."""
    for reason, count in left_out.items():
        notice = f"Left out {count:,} of {counted(drawn, 'example')}, since {WHY_LEFT_OUT[reason]}."
        yield from beside(NOTICES, notice) if count < _FEW_LEFT_OUT * drawn else [notice]
    if resized:
        yield from beside(
            NOTICES,
            f"In {resized:,} of {counted(drawn, 'pair')} the prompts differ in length. Each runs as it was "
            "written, and their tokens line up by the text that they share.",
        )
    if merged:
        yield from beside(
            NOTICES,
            f"In {merged:,} of {counted(drawn, 'pair')} an answer shares a token with the end of the prompt, "
            "so scoring starts before that token. A space before the answer usually parts them.",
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


def intervention_findings(
    found: Interventions, arguments: RunArguments, has_nodes: bool, outlines: SideBySide | None
) -> Iterator[str]:
    """What a run's stages after scoring found, with its curves last. Each was asked for, so its first finding leads."""
    if found.refined_edges:
        checked = ", and a check of the top edges includes them" if found.verification else ""
        edges = counted(found.refined_edges, "edge")
        yield from beside("Top edges", f"The scores of {edges}, the largest, come from exact patching{checked}.")
    if found.verification:
        checks = list(_verification_findings(found.verification, arguments.method))
        yield from (*checks[:1], *beside("verification", *checks[1:]))
    if found.positions and has_nodes:
        yield from position_findings(found.positions, helping_sign(arguments.metric), arguments.has_direction)
        yield from beside("position-differences", *_position_gap(found.positions, outlines))
    if found.transfer:
        yield from _transfer_findings(found.transfer)
    yield from curve_findings(found.curves or (), arguments.metric)


def _verification_findings(checks: Sequence[Verification], method: str) -> Iterator[str]:
    has_signs_removed = checks[0].by_magnitude and method != "fisher"
    compared = "estimates' magnitudes" if has_signs_removed else "estimates"
    for kind, agreements in ("top", [check.top for check in checks]), ("random", [check.random for check in checks]):
        if known := [agreement.spearman for agreement in agreements if agreement.spearman is not None]:
            over = f" (the median over {len(known)} subtasks)" if len(known) > 1 else ""
            yield (
                f"On {agreements[0].edges} {kind} edges, the {compared} agree with exact patching at "
                f"ρ = {median(known):.2f}{over}."
            )


def position_findings(positions: PositionStatistics, sign: int, has_direction: bool) -> Iterator[str]:
    """`sign` is that of the score of a node that helps."""
    whole = np.nan_to_num(np.array(positions.circuits[0].scores, dtype=float)) * sign
    whole[np.array(positions.nodes) == "input"] = 0  # it scores wherever the two prompts differ
    leaders = []
    for column in sorted(np.argsort(-whole.clip(min=0).sum(axis=0), kind="stable")[:3]):
        if nodes := [positions.nodes[row] for row in np.argsort(-whole[:, column])[:3] if whole[row, column] > 0]:
            leaders.append(f"at {positions.names[column]!r}, {and_list(nodes)}")
    if leaders:
        yield f"By position, the nodes that {'help' if has_direction else 'matter'} most are: {'; '.join(leaders)}."


def _position_gap(positions: PositionStatistics, outlines: SideBySide | None) -> Iterator[str]:
    if gap := positions.largest_gap:
        names, totals = [each.subtask for each in positions.circuits[1:]], positions.totals(outlines)
        a, b = names.index(gap.a), names.index(gap.b)
        cell = positions.nodes.index(gap.node), positions.names.index(gap.position)
        x, y = (np.array(positions.circuits[i + 1].scores)[cell] / totals[i][j] for i, j in ((a, b), (b, a)))
        yield (
            f"By position, the clearest difference of any pair is that {gap.node} at {gap.position!r} has a share of "
            f"{abs(x):.1%} in {gap.a}, and of {abs(y):.1%} in {gap.b}{', with the opposite sign' if x * y < 0 else ''}."
        )


def _transfer_findings(transfer: Transfer) -> Iterator[str]:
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


def curve_findings(curves: Sequence[Curve], metric: str) -> Iterator[str]:
    """`metric` is the one that the edges were scored under."""
    for curve in curves:
        if curve.cpr is None:  # the whole model and the empty circuit score the same
            continue
        whose = "" if curve.subtask is None else f" of {curve.subtask}"
        examples = f"On {'fresh' if curve.fresh else 'the scored'} examples{whose}"
        if curve.metric_name != metric:
            examples += f", judged by {curve.metric_name} with edges scored under {metric}"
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


def signed_ranking_notice(scored_under: str, judged_by: str) -> str:
    return (
        "The signed ranking is by how much an edge helps under the run's own metric, "
        f"{scored_under}. To rank by {judged_by}, score a run under it."
    )


def circuit_notices(chosen: Selection, knockout: bool) -> Iterator[str]:
    if knockout and chosen.nodes[: chosen.graph.n_inputs].all():
        yield "The knockout includes `input`, without which nothing is left. Leave it out to test the other nodes."
    if isinstance(chosen, WithNeurons) and chosen.has_only_neurons and not knockout:
        yield "The circuit names only neurons, so every other neuron is ablated, and attention is kept."
    is_mlp = np.array([name.startswith("m") and not chosen.graph.layers for name in chosen.graph.nodes])
    has_mlp = isinstance(chosen, WithNeurons) or chosen.nodes[is_mlp].any()
    if not knockout and chosen.nodes.any() and is_mlp.any() and not has_mlp:
        yield "The circuit names no MLP, so every MLP is ablated. To keep them, as most papers do, add m*."
    is_norm = np.array([name.startswith("n") and not chosen.graph.layers for name in chosen.graph.nodes])
    if not knockout and chosen.nodes.any() and not chosen.nodes[is_norm].all():
        yield "Every path of this model leads through each of its norms, and the circuit lacks some. Add n*."


def _weak_subtasks(by_subtask: Mapping[str, float | None], goal: float) -> Iterator[str]:
    known = {name: value for name, value in by_subtask.items() if value is not None}
    weak = [f"{name} ({value:.2f})" for name, value in known.items() if abs(1 - value) > 1 - goal + _SUBTASK_SLACK]
    if weak and len(known) > 1:
        yield (
            f"The target is for the whole task, and the circuit is far from it on {listed(weak)}. "
            "`--subtask` finds a circuit for one subtask."
        )


def pruning_notices(graph: Graph, result: CircuitFaithfulness, goal: float | int, is_written: bool) -> Iterator[str]:
    if isinstance(goal, float):
        if result.edges == graph.n_edges:
            yield "No smaller circuit than the whole model reaches the target. Lower it, or hold out more examples."
        elif result.faithfulness is not None and abs(1 - result.faithfulness) > 1 - goal:
            yield (
                "The circuit reached the target on the examples that chose its size, but misses it on the unseen ones. "
                "Raise `held_out`, or the target."
            )
        yield from _weak_subtasks(result.by_subtask or {}, goal)
    elif not result.edges:
        yield f"The mask's first path from `input` to `logits` has more than {goal:,} edges, so the circuit is empty."
    if is_written and not shape_of(graph):
        yield (
            "MIB's JSON describes only transformers whose layers are all alike. This file's `cfg` lists the graph "
            "instead, so edgewise reads it and MIB does not."
        )


def patching_findings(result: PatchingResult) -> Iterator[str]:
    """The answer comes first, and then what it is a share of."""
    metric = f"the metric ({result.metric})" if result.metric else "the metric"
    is_noise = abs(result.clean - result.corrupted) <= 2 * (result.difference_error or 0)
    if not is_noise:
        strongest = [_strongest(result, place) for place in result.heads]
        first, *others = (sentence for _, sentence in sorted(strongest, key=lambda each: -each[0]))
        yield f"{first} of the difference that the corrupted prompts make to {metric}."
        yield from (f"{sentence}." for sentence in others)
    yield (
        f"Over {counted(result.n, 'pair', 'pairs')}, {metric} is {result.clean:z.3g} on the clean prompts and "
        f"{result.corrupted:z.3g} on the corrupted ones."
    )
    if is_noise:
        yield "That difference is within its noise, so recoveries, which are shares of it, mean little."
    if example := result.example:
        texts = example.clean, example.corrupted, example.answer, example.wrong_answer
        clean, corrupted, answer, wrong = (json.dumps(text, ensure_ascii=False) for text in texts)
        against = f" rather than {wrong}" if example.wrong_answer else ""
        yield f"One pair's clean prompt is {clean}, its corrupted one {corrupted}, and its answer {answer}{against}."


def _strongest(result: PatchingResult, place: str) -> tuple[float, str]:
    """The highest recovery of a head that is patched at `place`, and the sentence that reports it."""
    heads = result.heads[place]
    layer, head = highest_head(heads.recovery)
    recovery, error = heads.recovery[layer][head] or 0.0, heads.error[layer][head]
    spread = "" if error is None else f" ± {100 * error:.0f}"
    name = result.node_name(layer, head)
    return recovery, f"Patched at the {place}, {name} recovers the most: {100 * recovery:z.0f}{spread}%"


def highest_head(scores: Any) -> tuple[int, int]:
    """The layer and the head with the highest score. `scores` has a row, of any length, for each layer."""
    layer = int(np.argmax([np.max(row, initial=-np.inf) for row in scores]))
    return layer, int(np.argmax(scores[layer]))
