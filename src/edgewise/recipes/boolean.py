"""Section 5 of the paper: Boolean expressions, with and without parentheses."""

from collections import Counter
from collections.abc import Iterator, Mapping

from edgewise.errors import EdgewiseError
from edgewise.recipes.case_study import CaseStudy, StabilityRun
from edgewise.recipes.claims import Share, gain, in_points, judge, lies_above, share
from edgewise.report.figures import format_interval, format_number, format_p
from edgewise.stats.estimates import LEVEL
from edgewise.stats.results import GroupTests
from edgewise.store.claims import Behaviour, BooleanReproduction, Claim, StoredTable
from edgewise.tasks.builtin.reasoning import OPERATORS, boolean_consistency

STABLE = 0.1
"""Accuracy counts as stable if it surely changes by less than this. In the paper, it falls by 0.4 for `not`."""


def boolean(study: CaseStudy, max_length: int, max_depth: int, accuracy_n: int, seed: int) -> BooleanReproduction:
    """Each set of operators gets two runs.

    The grid has a subtask for each length and depth, and is asked only the examples that it scores. The paired run
    answers the same `accuracy_n` expressions without and with parentheses.
    """
    if max_depth < 1 or max_length < 3:
        raise EdgewiseError("The study needs a max_depth of 1 or more, and a max_length of 3 or more.")
    lengths, depths = range(1, max_length + 1), range(1, max_depth + 1)
    options = {"max_length": max_length, "max_depth": max_depth, "contrast": ["depth=0"], "accuracy_n": None}
    grids, paired, claims = {}, {}, list[Claim]()
    for operators in OPERATORS:
        grids[operators] = study.run(operators, "boolean", None, operators=operators, **options)
        task = boolean_consistency(operators=operators, lengths=lengths, depths=depths, n=accuracy_n, seed=seed)
        paired[operators] = study.run(f"{operators} paired", task, ())
        claims += [stability_claim(operators, grids[operators]), circuit_claim(operators, paired[operators])]
        claims += behaviour_claims(operators, paired[operators])

    return BooleanReproduction(
        **study.conclusions(claims),
        notices=[f"{operators}: {notice}" for operators, run in grids.items() for notice in run.summary.notices or ()],
        tables=[_stability_table(grids), _behaviour_table(paired)],
        contrasts={operators: _contrast(run) for operators, run in grids.items()},
        behaviours={
            operators: Behaviour(change=_change(run), consistency=_consistency(run))
            for operators, run in paired.items()
        },
    )


def circuit_claim(operators: str, paired: StabilityRun) -> Claim:
    without, with_parentheses = paired.summary.names
    return paired.judge_different(f"{operators}: parentheses change the circuit.", [(without, with_parentheses)])


def stability_claim(operators: str, grid: StabilityRun) -> Claim:
    test = _contrast(grid)
    groups = test.within_a, test.within_b
    return judge(
        f"{operators}: stability across expressions with and without parentheses is below that within either.",
        f"Without {format_number(test.within_a.value)}, with {format_number(test.within_b.value)}, "
        f"across {format_number(test.across.value)} (ceiling {format_number(grid.median_ceiling)}); "
        f"permutation p {format_p(test.permutation_p)}, block p {format_p(test.block_p)}.",
        # The paper's test asks whether the grouping matters, and the block test whether the gap is more than noise.
        holds=all(p is not None and p < LEVEL for p in (test.permutation_p, test.block_p)),
        fails=all(group.low is not None for group in groups)
        and any(lies_above(test.across, group) for group in groups),
    )


def behaviour_claims(operators: str, paired: StabilityRun) -> Iterator[Claim]:
    without, with_parentheses = (share(paired.correct(name)).value for name in paired.summary.names)
    change, consistency = _change(paired), _consistency(paired)
    accuracy = f"{without:.0%} without, {with_parentheses:.0%} with: {in_points(change)}."
    agreement = f"Self-consistency {format_interval(consistency, '.0%')}."
    flips, keeps = consistency.high < 0.5, consistency.low > 0.5
    if operators == "not":
        rules = [
            ("parentheses lower accuracy sharply", accuracy, change.high < -STABLE, change.low > -STABLE),
            ("parentheses flip the prediction", agreement, flips, keeps),
        ]
    else:
        is_small, is_large = max(-change.low, change.high) < STABLE, max(change.low, -change.high) > STABLE
        rules = [
            ("accuracy is stable under parentheses", accuracy, is_small, is_large),
            ("the model is self-consistent under parentheses", agreement, keeps, flips),
        ]
    # A model that cannot do the task at all says nothing about how parentheses affect it.
    # Chance is not 50%: parentheses change values more often one way than the other, so only one side can be balanced.
    is_able = paired.beats_chance(paired.summary.names[0])
    for claim, measured, holds, fails in rules:
        doubt = "" if is_able else " Not above chance."
        yield judge(f"{operators}: {claim}.", measured + doubt, holds=is_able and holds, fails=is_able and fails)


def _contrast(grid: StabilityRun) -> GroupTests:
    """The tests of depth 0 against the other depths. For Fisher scores, they go by `shared`."""
    assert grid.summary.contrast
    return grid.summary.contrast.shared or grid.summary.contrast


def _change(paired: StabilityRun) -> Share:
    """The change in accuracy when parentheses are added."""
    return gain(*map(paired.correct, paired.summary.names))


def _consistency(paired: StabilityRun) -> Share:
    """The share of expressions that are answered equally well without and with parentheses."""
    return share([a == b for a, b in zip(*map(paired.correct, paired.summary.names), strict=True)])


def _stability_table(grids: Mapping[str, StabilityRun]) -> StoredTable:
    rows, measure = [], "likeness of scores" if any(grid.summary.shared for grid in grids.values()) else "ρ"
    for operators, grid in grids.items():
        test = _contrast(grid)
        means = map(format_interval, (test.within_a, test.within_b, test.across))
        rows.append(
            [operators, format_number(grid.median_ceiling), *means, *map(format_p, (test.permutation_p, test.block_p))]
        )
    return StoredTable(
        title="Stability and parentheses",
        caption=f"The mean {measure} within each group of cells and across the two, with 95% intervals, and the tests "
        "of the gap.",
        columns=["operators", "ceiling", "without", "with", "across", "permutation p", "block p"],
        rows=rows,
    )


def _behaviour_table(paired: Mapping[str, StabilityRun]) -> StoredTable:
    rows = []
    for operators, run in paired.items():
        names, answers = run.summary.names, run.run.responses["extracted"].fillna("none")
        answer, count = Counter(answers).most_common(1)[0]
        shares = [format_interval(x, ".0%") for x in (*(share(run.correct(name)) for name in names), _consistency(run))]
        circuits = f"D {format_number(run.dissociation(*names).value)}, {run.verdict(*names)}"
        rows.append([operators, *shares, f"{answer} ({count / len(answers):.0%})", circuits])
    return StoredTable(
        title="The same expressions, without and with parentheses",
        caption="Answers are balanced with parentheses. A model that always gives one answer is self-consistent too.",
        columns=["operators", "accuracy without", "accuracy with", "self-consistency", "commonest answer", "circuits"],
        rows=rows,
    )
