"""The comparisons, and the Markdown table of their results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from scipy.stats import spearmanr

from benchmarks.peers.jobs import Job, Result

HEADER = ("work", "tool", "seconds", "× edgewise", "target", "peak GiB", "ρ with edgewise")


@dataclass(frozen=True)
class Comparison:
    title: str
    job: Job
    peers: Sequence[str]
    target: float | None = None
    """How many times as long as edgewise the fastest peer should take."""


@dataclass(frozen=True)
class Outcome:
    comparison: Comparison
    ours: Result
    theirs: Mapping[str, Result | str]
    """By the peer's name and version: its result, or the error that stopped it."""

    @property
    def ratios(self) -> dict[str, float]:
        return {peer: r.seconds / self.ours.seconds for peer, r in self.theirs.items() if isinstance(r, Result)}

    @property
    def errors(self) -> dict[str, str]:
        return {peer: error for peer, error in self.theirs.items() if isinstance(error, str)}

    @property
    def verdict(self) -> str | None:
        """Of the target. One peer can show that it is missed, but only all of them that it is met."""
        if (target := self.comparison.target) is None:
            return None
        if any(ratio < target for ratio in self.ratios.values()):
            return "MISSED"
        return "met" if len(self.ratios) == len(self.comparison.peers) else "undecided"


def pooled(rounds: Sequence[Outcome]) -> Outcome:
    """Each tool's median time and highest peak, or its first error."""

    def pool(results: Sequence[Result | str]) -> Result | str:
        if errors := [result for result in results if isinstance(result, str)]:
            return errors[0]
        times = [result.seconds for result in results]
        return replace(results[0], seconds=median(times), peak_gib=max(r.peak_gib for r in results), rounds=times)

    theirs = {peer: pool([outcome.theirs[peer] for outcome in rounds]) for peer in rounds[0].theirs}
    return Outcome(rounds[0].comparison, pool([outcome.ours for outcome in rounds]), theirs)


def agreement(ours: Result, theirs: Result) -> float | None:
    """Spearman's ρ over every edge, under the peer's metric. None for training, which has no scores."""
    if not ours.scores:
        return None
    ((metric, scores),) = theirs.scores.items()
    reference = ours.scores[metric]
    if scores.keys() != reference.keys():
        raise ValueError(f"{len(scores.keys() ^ reference.keys()):,} edges are in only one of the two graphs")
    if not all(map(math.isfinite, scores.values())) or len(set(scores.values())) == 1:
        raise ValueError("its scores are not finite, or are all the same")
    return float(spearmanr(list(reference.values()), [scores[edge] for edge in reference]).statistic)


def markdown(outcomes: Sequence[Outcome]) -> str:
    rows = [HEADER, ("---",) * len(HEADER), *(row for outcome in outcomes for row in _rows(outcome))]
    notes = [f"- {o.comparison.title}: {peer} did not run: `{e}`" for o in outcomes for peer, e in o.errors.items()]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes]).rstrip()


def _rows(outcome: Outcome) -> list[tuple[str, ...]]:
    comparison, ours, ratios = outcome.comparison, outcome.ours, outcome.ratios
    job = comparison.job
    work = f"{comparison.title}, {job.n} pairs" if job.n else comparison.title
    fastest = min(ratios, key=ratios.__getitem__, default=None)
    rows = [(work, "edgewise", _seconds(ours), "1", "", f"{ours.peak_gib:.1f}", "")]
    for peer, theirs in outcome.theirs.items():
        if isinstance(theirs, str):
            rows.append(("", peer, "did not run", "", "", "", ""))
            continue
        target = f"{comparison.target:g}: {outcome.verdict}" if peer == fastest and outcome.verdict else ""
        rho = agreement(ours, theirs)
        agrees = "" if rho is None else f"{rho:.3f}"
        if rho is not None and job.metric not in theirs.scores:
            agrees += f" (`{next(iter(theirs.scores))}`)"
        rows.append(("", peer, _seconds(theirs), f"{ratios[peer]:.1f}", target, f"{theirs.peak_gib:.1f}", agrees))
    return rows


def _seconds(result: Result) -> str:
    spread = f" ({min(result.rounds):.3f}–{max(result.rounds):.3f})" if len(result.rounds) > 1 else ""
    return f"{result.seconds:.3f}{spread}"
