"""Section 4 and appendix C of the paper: two-operand addition, with a subtask for each pair of digit counts."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.recipes.case_study import CaseStudy, StabilityRun, SubtaskPairs
from edgewise.recipes.claims import NEGLIGIBLE, gain, in_points, judge, judge_rise, lies_above
from edgewise.report.tables import format_interval, format_number, format_p
from edgewise.stats.accuracy import DECAY_PARAMETERS, fit_decay
from edgewise.stats.estimates import LEVEL
from edgewise.stats.families import components
from edgewise.stats.findings import accuracy_confounds
from edgewise.store.claims import AdditionReproduction, Claim, StoredTable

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
    return AdditionReproduction(
        **of_grid | study.conclusions(list(claims(grid, digits)), *grid.summary.findings, _carry_finding(carry)),
        tables=[_table("Commutativity", grid, _swapped(digits)), _table("Associativity", grid, _neighbours(digits))],
        circuits={name: grid.run.circuit(name).top().edges for name in _drawn_subtasks(digits)},
    )


def claims(grid: StabilityRun, digits: int) -> Iterator[Claim]:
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

    sweep, similarities = grid.summary.sweep, np.array(grid.summary.likeness, dtype=float)
    # Above the noise ceiling, noise alone splits families, so a claim can fail only at an α below it.
    ceiling = grid.median_ceiling or 0
    if grid.summary.shared:  # families then go by `shared`, which is already corrected for noise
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


def _table(title: str, grid: StabilityRun, pairs: SubtaskPairs) -> StoredTable:
    accuracy = {subtask.name: f"{subtask.accuracy:.0%}" for subtask in grid.summary.subtasks}
    rows = [
        [
            *(f"{a} and {b}", format_interval(grid.dissociation(a, b)), grid.verdict(a, b)),
            *(format_interval(grid.similarity(a, b)), f"{accuracy[a]} and {accuracy[b]}"),
        ]
        for a, b in pairs
    ]
    columns = ["cells", "D (95%)", "verdict", f"{grid.measure} (95%)", "accuracy"]
    caption = "Each pair of cells, in circuit and in accuracy."
    return StoredTable(title=title, caption=caption, columns=columns, rows=rows)
