"""The three case studies of the circuit stability paper. Each makes its runs of `stability`, and judges the claims."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.findings.similarity import accuracy_confounds
from edgewise.options.groups import TaskOptions
from edgewise.recipes.claims import (
    NEGLIGIBLE,
    CaseStudy,
    Share,
    StabilityRun,
    SubtaskPairs,
    gain,
    in_points,
    judge,
    judge_rise,
    lies_above,
    notices_of,
    share,
)
from edgewise.report.figures import MISSING, format_interval, format_number, format_p
from edgewise.stats.accuracy import DECAY_PARAMETERS, fit_decay
from edgewise.stats.comparison import RunPair
from edgewise.stats.estimates import LEVEL
from edgewise.stats.families import components
from edgewise.stats.results import GroupTests
from edgewise.store.summaries import (
    AdditionReproduction,
    Behaviour,
    BooleanReproduction,
    ChainOfThoughtReproduction,
    Claim,
    ComparisonSummary,
    StoredTable,
)
from edgewise.studies.compare import compare
from edgewise.tasks.builtin.reasoning import OPERATORS, boolean_consistency
from edgewise.tasks.prompting import STYLES
from edgewise.tasks.registry import resolve_task

# Section 4 and appendix C of the paper: two-operand addition, with a subtask for each pair of digit counts.

PAPER_ALPHA = 0.6
GOOD_AGREEMENT = 0.5
"""The adjusted Rand index from which the families found count as the paper's."""


def addition(study: CaseStudy, digits: int) -> AdditionReproduction:
    if digits < 3:
        raise EdgewiseError("The paper's five families need operands of up to 3 digits or more.")
    first, near, far = _drawn_subtasks(digits)
    tested = [*_swapped(digits), *_neighbours(digits), (first, near), (first, far)]
    grid = study.run("digits", "addition", tested, digits=digits, alpha=PAPER_ALPHA)
    carry = study.run("carry", "addition", (), digits=min(digits, 3), partition="carry")

    of_grid = {name: value for name, value in grid.summary if name in AdditionReproduction.model_fields}
    of_grid["notices"] = notices_of({"digits": grid})
    return AdditionReproduction(
        **of_grid
        | study.conclusions(list(addition_claims(grid, digits)), *grid.summary.findings, _carry_finding(carry)),
        tables=[
            _pairs_table("Commutativity", grid, _swapped(digits)),
            _pairs_table("Associativity", grid, _neighbours(digits)),
        ],
        circuits={name: grid.run.circuit(name).top().edges for name in _drawn_subtasks(digits)},
    )


def addition_claims(grid: StabilityRun, digits: int) -> Iterator[Claim]:
    sizes, swapped = range(1, digits + 1), _swapped(digits)
    off_diagonal = [(f"{a}+{a + 1}", f"{a}+{a}") for a in sizes[:-1]]
    yield from _families(grid)
    yield grid.judge_different("Not commutative in circuit: (a, b) and (b, a) differ.", swapped)
    yield _second_is_easier(grid, "Not commutative in accuracy: it is higher with the longer operand first.", swapped)
    yield grid.judge_different("Not associative in circuit: neighbouring cells differ.", _neighbours(digits))
    claim = "Not associative in accuracy: it is higher at (a, a) than at (a, a + 1)."
    yield _second_is_easier(grid, claim, off_diagonal)
    yield _decay(grid, "along the diagonal", [f"{a}+{a}" for a in sizes], [2 * a for a in sizes])
    yield _decay(grid, "along the one-digit row", [f"{a}+1" for a in sizes], sizes)
    yield _subcircuits(grid, *_drawn_subtasks(digits))
    yield _generalisation(grid)


def paper_family(a: int, b: int) -> str:
    """The paper's five families overlap. Here equal digits take precedence, and then a one-digit second operand."""
    if a == b or b == 1:
        return "equal-digit" if a == b else "single-digit"
    return "one-digit difference" if abs(a - b) == 1 else "leading-heavy" if a > b else "trailing-heavy"


def _swapped(digits: int) -> SubtaskPairs:
    return [(f"{a}+{b}", f"{b}+{a}") for a, b in combinations(range(1, digits + 1), 2)]


def _neighbours(digits: int) -> SubtaskPairs:
    cells = [(a, b) for a in range(1, digits + 1) for b in range(1, digits)]
    return [(f"{a}+{b}", f"{a}+{b + 1}") for a, b in cells] + [(f"{b}+{a}", f"{b + 1}+{a}") for a, b in cells]


def _drawn_subtasks(digits: int) -> tuple[str, str, str]:
    """The report draws the circuits of the largest subtask, of one of its family, and of one of another family."""
    return f"{digits}+{digits}", f"{digits - 1}+{digits - 1}", f"2+{max(digits - 1, 3)}"


def _families(grid: StabilityRun) -> Iterator[Claim]:
    from sklearn.metrics import adjusted_rand_score

    sweep, similarities = grid.summary.sweep, np.array(grid.measure.values, dtype=float)
    # Above the noise ceiling, noise alone splits families, so a claim can fail only at an α below it.
    ceiling = grid.median_ceiling or 0
    if grid.measure.is_corrected:
        ceiling = 1 if np.isfinite(similarities).all() else 0
    paper = [paper_family(*map(int, name.split("+"))) for name in grid.summary.names]
    agreement = {alpha: adjusted_rand_score(paper, components(similarities, alpha)) for alpha in sweep.alphas}
    count, best = dict(zip(sweep.alphas, sweep.counts, strict=True)), max(agreement, key=agreement.__getitem__)
    yield judge(
        "At α = 0.6 the subtasks fall into the five named families.",
        f"Families: {count[PAPER_ALPHA]}; adjusted Rand index {agreement[PAPER_ALPHA]:.2f} (at best "
        f"{agreement[best]:.2f}, at α = {best:g}); median ceiling {format_number(grid.median_ceiling)}.",
        holds=agreement[PAPER_ALPHA] >= GOOD_AGREEMENT,
        fails=ceiling > PAPER_ALPHA,
    )
    yield judge(
        "At α = 0.4 there is one family.", f"Families: {count[0.4]}.", holds=count[0.4] == 1, fails=ceiling > 0.4
    )
    low, high = sweep.critical or (None, None)
    yield judge(
        "80% of the families appear between α = 0.58 and 0.79.",
        f"Between {format_number(low)} and {format_number(high)}.",
        holds=sweep.critical and np.allclose(sweep.critical, (0.58, 0.79), rtol=0, atol=0.05),
        fails=sweep.critical and ceiling > 0.79,
    )


def _second_is_easier(grid: StabilityRun, claim: str, pairs: SubtaskPairs) -> Claim:
    first, second = (grid.correct(*names) for names in zip(*pairs, strict=True))
    change, is_able = gain(first, second), max(fmean(first), fmean(second)) >= NEGLIGIBLE
    measured = f"{fmean(second):.0%} against {fmean(first):.0%}: {in_points(change)}."
    return judge_rise(claim, measured, change if is_able else None)


def _decay(grid: StabilityRun, where: str, subtasks: Sequence[str], x: Sequence[int]) -> Claim:
    claim = f"Accuracy {where} follows b − c·0.95^(a·x), with R² above 0.99."
    y = np.array([fmean(grid.correct(name)) for name in subtasks])
    fit, accuracies = fit_decay(x, y), ", ".join(f"{value:.0%}" for value in y)
    if fit is None or (y >= NEGLIGIBLE).sum() <= DECAY_PARAMETERS:  # three parameters fit any three points above zero
        return judge(claim, f"{accuracies}: a fit takes five cells that vary, with four of them at 5% or more.")
    error, sampling_error = ((fit.predict(x) - y) ** 2).sum(), (y * (1 - y)).sum() / len(grid.correct(subtasks[0]))
    measured = f"R² = {fit.r2:.3f} (a = {fit.a:.3g}, b = {fit.b:.2f}, c = {fit.c:.3g}) for {accuracies}."
    return judge(claim, measured, holds=fit.r2 > 0.99 and y[-1] < y[0], fails=error > 2 * sampling_error)


def _subcircuits(grid: StabilityRun, first: str, near: str, far: str) -> Claim:
    top = {name: grid.run.circuit(name).top() for name in (first, near, far)}
    within, across = grid.dissociation(first, near), grid.dissociation(first, far)
    return judge(
        f"The circuit of {first} shares more with {near}, of its own family, than with {far}.",
        f"Top-200 overlap {top[first].overlap(top[near]):.2f} against {top[first].overlap(top[far]):.2f}; "
        f"D {format_interval(within)} against {format_interval(across)}.",
        holds=lies_above(across, within),
        fails=lies_above(within, across),
    )


def _generalisation(grid: StabilityRun) -> Claim:
    claim, mantel = "Subtasks with less similar circuits differ more in accuracy.", grid.summary.mantel
    if mantel.accuracy is None:
        return judge(claim, "Accuracy does not vary.")
    tests = {
        "Mantel r": mantel.accuracy,
        "given prompt length": mantel.given_length,
        "given the ceilings": mantel.given_ceiling,
    }
    measured = "; ".join(f"{name} {test.r:.2f} (p {format_p(test.p_value)})" for name, test in tests.items() if test)
    confounds = accuracy_confounds(grid.summary)
    return judge(claim, f"{measured}.", holds=mantel.accuracy.p_value < LEVEL and "unequal noise" not in confounds)


def _carry_finding(run: StabilityRun) -> str:
    without, with_carry = run.summary.names
    return (
        f"Carry against no carry: D is {format_interval(run.dissociation(without, with_carry))} (verdict: "
        f"{run.verdict(without, with_carry)}), and "
        f"a carry changes accuracy by {in_points(gain(run.correct(without), run.correct(with_carry)))}."
    )


def _pairs_table(title: str, grid: StabilityRun, pairs: SubtaskPairs) -> StoredTable:
    accuracy = {subtask.name: f"{subtask.accuracy:.0%}" for subtask in grid.summary.subtasks}
    rows = [
        [
            *(f"{a} and {b}", format_interval(grid.dissociation(a, b)), grid.verdict(a, b)),
            *(format_interval(grid.similarity(a, b)), f"{accuracy[a]} and {accuracy[b]}"),
        ]
        for a, b in pairs
    ]
    columns = ["cells", "D (95%)", "verdict", f"{grid.measure.symbol} (95%)", "accuracy"]
    caption = "Each pair of cells, in circuit and in accuracy."
    return StoredTable(title=title, caption=caption, columns=columns, rows=rows)


# Section 5 of the paper: Boolean expressions, with and without parentheses.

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
        notices=notices_of(grids),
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
    assert grid.measure.contrast
    return grid.measure.contrast


def _change(paired: StabilityRun) -> Share:
    """The change in accuracy when parentheses are added."""
    return gain(*map(paired.correct, paired.summary.names))


def _consistency(paired: StabilityRun) -> Share:
    """The share of expressions that are answered equally well without and with parentheses."""
    return share([a == b for a, b in zip(*map(paired.correct, paired.summary.names), strict=True)])


def _stability_table(grids: Mapping[str, StabilityRun]) -> StoredTable:
    rows, measure = [], "likeness of scores" if any(grid.measure.is_corrected for grid in grids.values()) else "ρ"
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


# Section 6 of the paper: does chain-of-thought prompting make circuits more stable over five random cells?

CELLS = 5
PATCHINGS = {
    "clean-to-clean": "on the model's own response",
    "noisy-to-clean": "on the final answer alone, a control that the paper lacks",
}
DIRECT_RESPONSE = 16
"""The most tokens in a response that has no reasoning. Without a limit, a base model writes on and on."""
_CAVEAT = "The cells are random samples of one task, so stability here measures how little noise the scores have."


def chain_of_thought(
    study: CaseStudy, data: str | Path | None, worked: str | None, max_new_tokens: int
) -> ChainOfThoughtReproduction:
    task, runs = str(data or "sports"), {}
    # A bad file should fail now, rather than after the first runs.
    resolve_task(task, TaskOptions(random_cells=CELLS, worked=worked, prompting="chain-of-thought"))
    for patching, style in product(PATCHINGS, STYLES):
        limit = max_new_tokens if style == "chain-of-thought" else min(max_new_tokens, DIRECT_RESPONSE)
        options = {"random_cells": CELLS, "worked": worked, "prompting": style, "patching": patching}
        runs[f"{style}, {patching}"] = study.run(f"{style} {patching}", task, None, max_new_tokens=limit, **options)

    claims = [_accuracy_claim(runs["few-shot, clean-to-clean"], runs["chain-of-thought, clean-to-clean"])]
    rows, tests = [], []
    for patching in PATCHINGS:
        names = [f"{style}, {patching}" for style in reversed(STYLES)]
        comparison = ComparisonSummary.model_validate(compare({name: runs[name].run for name in names})._record)
        rows += comparison.runs
        tests += comparison.pairs
        claims.append(_prompting_claim(patching, comparison))
    return ChainOfThoughtReproduction(
        **study.conclusions(claims, _CAVEAT),
        notices=notices_of(runs),
        tables=[_prompting_table(tests)],
        runs=rows,
        pairs=tests,
    )


def _accuracy_claim(direct: StabilityRun, reasoned: StabilityRun) -> Claim:
    change, is_able = gain(direct.correct(), reasoned.correct()), direct.beats_chance() or reasoned.beats_chance()
    accuracies = " against ".join(format_interval(share(run.correct()), ".0%") for run in (reasoned, direct))
    measured = f"{accuracies}: {in_points(change)}.{'' if is_able else ' Neither is above chance.'}"
    return judge_rise(
        "Chain of thought raises accuracy over few-shot prompting.", measured, change if is_able else None
    )


def _prompting_claim(patching: str, comparison: ComparisonSummary) -> Claim:
    (reasoned, direct, _), test = comparison.runs, comparison.pairs[0]
    shared = [format_interval(run.mean_shared) for run in (reasoned, direct) if run.mean_shared]
    is_known = len(shared) == 2 and MISSING not in shared
    beyond_floor = f" Beyond the floor and the noise, the likeness is {' against '.join(shared)}." * is_known
    return judge_rise(
        f"Chain of thought raises stability over few-shot prompting ({patching}, {PATCHINGS[patching]}).",
        f"{format_interval(reasoned.stability)} against {format_interval(direct.stability)}, under ceilings of "
        f"{format_number(reasoned.ceiling)} and {format_number(direct.ceiling)}, scoring "
        f"{reasoned.scored_tokens:.1f} and {direct.scored_tokens:.1f} tokens; t-test p "
        f"{format_p(test.t_test_p)}, block p {format_p(test.block_p)}.{beyond_floor}",
        test.shared_difference or test.difference,
        negligible=abs((direct.mean_shared or direct.stability).value or 0) / 10,
    )


def _prompting_table(tests: Sequence[RunPair]) -> StoredTable:
    return StoredTable(
        title="Tests between promptings",
        caption="The paper's t-test treats pairs of cells as independent; the block test takes its error from blocks.",
        columns=["this", "minus this", "difference in stability", "t-test p", "block p"],
        rows=[[t.a, t.b, format_interval(t.difference), format_p(t.t_test_p), format_p(t.block_p)] for t in tests],
    )
