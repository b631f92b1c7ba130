"""What interventions showed: a run's stages after scoring, and the commands `evaluate`, `prune` and `patch`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.circuits.graph import Graph, shape_of
from edgewise.circuits.hard import Selection
from edgewise.circuits.soft import helping_sign
from edgewise.methods.patching_result import PatchingResult
from edgewise.stats.top_edges import PositionStatistics
from edgewise.store.evaluations import (
    CircuitFaithfulness,
    Curve,
    Transfer,
    Verification,
)
from edgewise.store.summaries import Interventions, RunArguments
from edgewise.text import counted, listed

if TYPE_CHECKING:
    pass


FAITHFUL = 0.9
_SUBTASK_SLACK = 0.1  # a subtask has few of the unseen examples, so its faithfulness is noisier than the task's


def intervention_findings(found: Interventions, arguments: RunArguments, has_nodes: bool) -> Iterator[str]:
    """What a run's stages after scoring found, with its curves last."""
    if found.refined_edges:
        checked = ", and a check of the top edges includes them" if found.verification else ""
        yield f"The scores of {counted(found.refined_edges, 'edge')}, the largest, come from exact patching{checked}."
    if found.verification:
        yield from _verification_findings(found.verification, arguments.method)
    if found.positions and has_nodes:
        yield from position_findings(found.positions, helping_sign(arguments.metric), arguments.has_direction)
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
            leaders.append(f"at {positions.names[column]!r}, {', '.join(nodes)}")
    if leaders:
        yield f"By position, the nodes that {'help' if has_direction else 'matter'} most are: {'; '.join(leaders)}."
    if gap := positions.largest_gap:
        yield (
            f"By position, {gap.a!r} and {gap.b!r} differ most: {gap.node} at {gap.position!r} has "
            f"{abs(gap.shares[0]):.1%} of the score in the first, and {abs(gap.shares[1]):.1%} in the second"
            f"{', with the opposite sign' if gap.shares[0] * gap.shares[1] < 0 else ''}."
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
    is_mlp = np.array([name.startswith("m") and not chosen.graph.layers for name in chosen.graph.nodes])
    if not knockout and chosen.nodes.any() and is_mlp.any() and not chosen.nodes[is_mlp].any():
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
