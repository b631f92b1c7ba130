"""What `stability` found: which subtasks share a circuit, and the knockouts that show it."""

from collections.abc import Iterator, Sequence

from edgewise.circuits.graph import Graph
from edgewise.findings.similarity import ceiling_findings, sample_notes, similarity_findings
from edgewise.stats.estimates import Estimate
from edgewise.stats.results import PairTest, Side, StabilityStatistics
from edgewise.stats.summary import Sampling
from edgewise.stats.verdicts import (
    FEWEST_EXAMPLES,
    LEAST_KEPT,
    MOST_FOR_ALL_PAIRS,
    clearest,
    does_the_job,
    has_own_need,
    is_saturated,
    may_be_alike,
    needs_own_edges,
    shows_in_accuracy,
)
from edgewise.text import and_list, beside, counted

_MOST_GROUPS, _MOST_MEMBERS = 5, 6
TESTED_PAIRS = "The pairs that were tested"
"""The title of the table by which the further findings on verdicts stand."""


def stability_findings(stats: StabilityStatistics, sampling: Sampling, graph: Graph) -> list[str]:
    """The verdict comes first, and then the likeness of the scores."""
    if stats.stability.value is None:
        return [*sample_notes(sampling), *ceiling_findings(stats)]
    verdicts = verdict_findings(stats, graph.parts)
    return [headline(stats, graph.parts), *verdicts, *similarity_findings(stats, sampling)]


def headline(stats: StabilityStatistics, parts: str) -> str:
    """`parts` names the graph's nodes, as in "heads and MLPs"."""
    count, different = len(stats.subtasks), stats.tests_called("different")
    subtasks = "both subtasks" if count == 2 else f"all {count} subtasks"
    if stats.knockouts is None:
        return (
            f"No edges were knocked out, so there is no verdict on whether the model uses one circuit for {subtasks}. "
            "The figures here say only how alike the scores are."
        )
    if different:
        answer = f"The model does not use one circuit for {subtasks}."
        if count == 2:
            answer = f"The model uses different circuits for {and_list(stats.names)}."
        groups = _groups(stats) if count > 2 else ()
        return " ".join([answer, *groups, knockout_text(clearest(different), stats.analysis.margin)])
    if stats.groups and len(stats.groups) == 1:
        return f"The model uses one circuit for {subtasks}, at the grain of {parts}. {_alike_text(stats)}"
    cannot_tell = f"It cannot yet be told whether the model uses one circuit for {subtasks}"
    if stats.pairs.untested == stats.pairs.total:
        return f"{cannot_tell}, because no pair of them could be tested."
    return " ".join([f"{cannot_tell}: no knockout surely tells two apart.", *(_groups(stats) if count > 2 else ())])


def verdict_findings(stats: StabilityStatistics, parts: str) -> Iterator[str]:
    if stats.knockouts is None:
        return
    pairs, margin = stats.pairs, stats.analysis.margin
    counts = {"different": pairs.different, "alike": pairs.alike, "too noisy to say": pairs.too_noisy}
    told = [f"{counted(n, 'is', 'are')} {text}" for text, n in (counts | {"untested": pairs.untested}).items() if n]
    grain = f" Alike holds at the grain of {parts}." if pairs.alike and len(stats.groups or ()) > 1 else ""
    count = f"Of {counted(pairs.total, 'pair')} of subtasks, {and_list(told)}.{grain}"
    if pairs.total > 1:  # the grain qualifies the headline's groups
        yield from [count] if grain else beside(TESTED_PAIRS, count)
    yield from beside(TESTED_PAIRS, *_one_sided(stats.tests_called("different"), margin))
    # Where some pair differs, the doubts about the others are not the answer, so only the first of them leads.
    undecided, leading = list(_undecided(stats)), 1 if pairs.different else 3
    yield from (*undecided[:leading], *beside(TESTED_PAIRS, *undecided[leading:]))
    yield from _untested(stats)


def knockout_text(test: PairTest, margin: float) -> str:
    """A pair that is different, in plain numbers."""
    a, b = sorted(test.sides, key=lambda side: -(side.specificity.value or 0))
    forced = [side.subtask for side in (a, b) if side.forced]
    is_in_accuracy = shows_in_accuracy(a, b) or (needs_own_edges(b, margin) and shows_in_accuracy(b, a))
    graded = ""
    if forced and is_in_accuracy:
        graded = f" For {and_list(forced)}, accuracy here is how often the answer beats the wrong answer."
    if not needs_own_edges(b, margin):
        opening = f"Some edges are needed by {a.subtask} and not by {b.subtask}: knocking out"
        return f"{opening} {counted(len(a.edges), 'edge')} {_effect(a, b)}.{graded}"
    return (
        f"Knocking out {counted(len(a.edges), 'edge')} {_effect(a, b)}. "
        f"Knocking out another {len(b.edges):,} {_effect(b, a)}.{graded}"
    )


def dissociation_text(figure: Estimate) -> str:
    return f"D = {figure.value:z.2f} (95% interval {figure.low:z.2f} to {figure.high:z.2f})"


def _effect(own: Side, other: Side) -> str:
    return (_in_accuracy if shows_in_accuracy(own, other) else _in_damage)(own, other)


def _in_accuracy(own: Side, other: Side) -> str:
    def change(side: Side, after: float | None) -> str:
        if after == side.accuracy:
            return f"leaves {side.subtask} at {after:.0%}"
        return f"takes {side.subtask} from {side.accuracy:.0%} to {after:.0%}"

    return f"{change(own, own.own.accuracy)}, and {change(other, other.other.accuracy)}"


def _in_damage(own: Side, other: Side) -> str:
    return (
        f"moves the predictions of {own.subtask} {own.own.damage.value:.0%} as far as corrupting its prompts does, "
        f"and those of {other.subtask} {other.other.damage.value:.0%}"
    )


def _groups(stats: StabilityStatistics) -> Iterator[str]:
    shared = [group for group in stats.groups or () if len(group) > 1]
    if len(shared) == 1:
        yield f"One circuit serves {_names(shared[0])}."
    elif shared:
        more = f"; and {counted(len(shared) - _MOST_GROUPS, 'more group')}" if len(shared) > _MOST_GROUPS else ""
        yield f"Each of these groups shares a circuit: {'; '.join(map(_names, shared[:_MOST_GROUPS]))}{more}."
    single = [group[0] for group in stats.groups or () if len(group) == 1]
    verdicts = {name: set(stats.verdicts[stats.names.index(name)]) - {None} for name in single}
    can_all_be_tested = all(row.blocks > 1 for row in stats.subtasks)
    if len(stats.subtasks) > MOST_FOR_ALL_PAIRS and can_all_be_tested:  # most pairs are then left out by design
        verdicts = {name: {stats.verdict_of(t) for t in stats.knockouts or () if name in t.names} for name in single}
    if own := [name for name in single if verdicts[name] == {"different"}]:
        yield f"There is a circuit of its own for {'each of ' if len(own) > 1 else ''}{_names(own)}."
    if unplaced := [name for name in single if name not in own]:
        yield f"No group is certain for {_names(unplaced)}."


def _names(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_MEMBERS + 1
    return and_list([*names[: _MOST_MEMBERS - 1], f"{rest} more"] if rest > 1 else names)


def _alike_text(stats: StabilityStatistics) -> str:
    tests = stats.tests_called("alike")
    closest = max(tests, key=lambda test: test.dissociation.value or 0)
    kept = [side.alone for test in tests for side in test.sides if side.alone]
    own, other = (sum(getattr(each, whose).value for each in kept) / len(kept) for whose in ("own", "other"))
    at_most = "at most " if len(tests) > 1 else ""
    return (
        f"Knocking out the edges that seem to set one apart harms the other about as much (D is {at_most}"
        f"{closest.dissociation.value:z.2f}). When circuits run alone, a subtask keeps on average {own:.0%} of its "
        f"prediction with its own circuit, and {other:.0%} with {'another' if at_most else 'the other'}'s."
    )


def _one_sided(different: Sequence[PairTest], margin: float) -> Iterator[str]:
    """The pair that the headline tells of is not repeated."""
    told, needs = clearest(different) if different else None, list[str]()
    for test in sorted(different, key=lambda test: -(test.dissociation.value or 0)):
        a, b = sorted(test.sides, key=lambda side: -(side.specificity.value or 0))
        if test is not told and not needs_own_edges(b, margin):
            needs.append(f"{a.subtask} needs edges that {b.subtask} does not")
    if needs:
        rest = f", and so on for {counted(len(needs) - 3, 'more pair')}" if len(needs) > 3 else ""
        which = "One difference is" if len(needs) == 1 else "Some differences are"
        yield f"{which} one-sided: {'; '.join(needs[:3])}{rest}."


def _undecided(stats: StabilityStatistics) -> Iterator[str]:
    margin, undecided = stats.analysis.margin, stats.tests_called("too noisy")
    low = [test for test in undecided if may_be_alike(test, margin)]
    if saturated := [test for test in low if is_saturated(test, margin)]:
        harmed, own = sorted(saturated[0].sides, key=lambda side: -(side.other.damage.value or 0))
        yield (
            f"Knockouts cannot part {_pairs(saturated)}: the edges that seem to be those of {own.subtask} alone "
            f"destroy {harmed.subtask} too, which would hide any difference."
        )
    low, undecided = ([test for test in each if test not in saturated] for each in (low, undecided))
    if one_sided := [test for test in low if any(has_own_need(side, margin) for side in test.sides)]:
        yield (
            f"D is below the margin for {_pairs(one_sided)}, but that does not make them alike. "
            f"{knockout_text(one_sided[0], margin)}"
        )
    low, undecided = ([test for test in each if test not in one_sided] for each in (low, undecided))
    if unmeasured := [test for test in low if test.sides[0].alone is None]:
        yield (
            f"For {_pairs(unmeasured)}, D is below this margin but not the run's own, so the circuits were not run "
            f"alone. Repeat the run's command with `--margin {margin:g}`."
        )
    if unproved := [t for t in low if t not in unmeasured and not all(does_the_job(s, margin) for s in t.sides)]:
        side = next(side for side in unproved[0].sides if not does_the_job(side, margin))
        assert side.alone
        why = f"its own circuit keeps only {side.alone.own.value:z.0%} of the prediction of {side.subtask}"
        if (side.alone.own.value or 0) >= LEAST_KEPT:
            why = (
                f"the other's circuit keeps {side.alone.other.value:z.0%} of the prediction of {side.subtask}, "
                f"and its own {side.alone.own.value:.0%}"
            )
        yield f"No knockout parts {_pairs(unproved)}, but that does not make them alike: run alone, {why}."
    rest = [test for test in undecided if test not in (*unmeasured, *unproved)]
    number = stats.names.index
    stuck = [test for test in rest if stats.n_needed[number(test.names[0])][number(test.names[1])] is None]
    if stuck:
        figure = "what each circuit loses on the other's job lies" if stuck[0] in low else "D lies"
        yield f"For {_pairs(stuck)}, {figure} on the margin of {margin:g}, so more examples may not settle that."
    if settled := [test for test in rest if test not in stuck]:
        which = _pairs(settled) if len(settled) == 1 else "a typical pair that is too noisy"
        yield f"About {stats.pairs.n_needed:,} examples of each subtask would settle {which}."


def _untested(stats: StabilityStatistics) -> Iterator[str]:
    tests, count = stats.tests_called("untested"), len(stats.subtasks)
    if still := [test for test in tests if any(side.n and side.own.damage.value is None for side in test.sides)]:
        name = next(side.subtask for side in still[0].sides if side.n and side.own.damage.value is None)
        yield f"Corrupting the prompts of {name} hardly changes the model's prediction, so no circuit can be tested."
    if len(tests) > len(still) or any(row.blocks == 1 for row in stats.subtasks):
        yield (
            f"A verdict takes {FEWEST_EXAMPLES} independent examples of each subtask beside those that chose the "
            "edges, with no prompt in common. Give each subtask 20 or more different prompts, in several blocks."
        )
    if count > MOST_FOR_ALL_PAIRS and stats.knockouts:
        yield (
            f"With more than {MOST_FOR_ALL_PAIRS} subtasks, not every pair is tested. A group is joined by a chain of "
            "alike pairs, and checked on the pairs in it whose scores are least alike."
        )


def _pairs(tests: Sequence[PairTest]) -> str:
    first = and_list(tests[0].names)
    return first if len(tests) == 1 else f"{first} (and {counted(len(tests) - 1, 'more pair')})"
