"""Do the tests and intervals keep their promises? Seeded simulations with a known truth.

    python -m benchmarks.calibration [--trials N] [--edges E]

An example's scores are  scale(e) · [ signal(e) + noise · (shared factors + own noise) ].  Scales span
orders of magnitude, signal and noise have heavy tails, and a few factors move all the edges of an example
together. Prints Markdown tables, and exits with status 1 if a promise is broken.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from edgewise.circuits.soft import Blocks
from edgewise.options.groups import ComparisonOptions
from edgewise.stats.comparison import Evidence, Judgement, judge
from edgewise.stats.estimates import LEVEL, Estimate, Floats
from edgewise.stats.families import families
from edgewise.stats.significance import compare_groups, compare_stability, same_circuit_p
from edgewise.stats.similarity import noise_ceiling, similarities
from edgewise.stats.subtasks import SubtaskScores

MOST_FALSE_ALARMS, LEAST_POWER, LEAST_COVERAGE, LEAST_RECOVERY = 0.07, 0.9, 0.9, 0.9
FULL_SIZE = 75_000
CLEARLY_DIFFERENT = 0.5
"""The correlation between the signals of two circuits that the test must tell apart."""


@dataclass(frozen=True)
class Sampling:
    n: int = 40
    blocks: int = 10
    noise: float = 3.0
    scale: float = 1.0


USUAL = Sampling()


class World:
    """The edges of one imaginary model, and a stream of random numbers."""

    def __init__(
        self, edges: int, seed: int, *, shared: float = 0.5, rank: int = 8, decades: float = 1, tail: float = 3
    ) -> None:
        """`shared` is the factors' share of the noise, `decades` the standard deviation of log10 scale, and
        `tail` the degrees of freedom of the signal's t distribution."""
        self.tail = tail
        self.rng = np.random.default_rng(seed)
        self.scales = 10 ** self.rng.normal(-4, decades, edges)
        self.loadings = self.rng.standard_normal((rank, edges)) * np.sqrt(shared / rank)
        self.own = np.sqrt(1 - shared)

    def signal(self, like: Floats | None = None, correlation: float = 0.0) -> Floats:
        fresh = self.rng.standard_t(self.tail, len(self.scales)) / np.sqrt(3)
        return np.asarray(fresh if like is None else correlation * like + np.sqrt(1 - correlation**2) * fresh)

    def blocks(self, signal: Floats, how: Sampling = USUAL) -> Blocks:
        """Each example's noise has its own size, which gives the tails of a t with 5 degrees of freedom."""
        block_of = np.arange(how.n) % how.blocks
        counts = np.bincount(block_of)
        # Given the sizes a block's mean is Gaussian, so one draw per block is exact.
        sizes = np.sqrt(np.bincount(block_of, 3 / self.rng.chisquare(5, how.n))) / counts
        noise = self.rng.standard_normal((len(counts), len(self.loadings))) @ self.loadings
        noise += self.own * self.rng.standard_normal(noise.shape, dtype=np.float32)
        scores = how.scale * self.scales * (signal + how.noise * sizes[:, None] * noise)
        return Blocks(scores.astype(np.float32), counts)

    def subtasks(self, signals: list[Floats], how: Sampling = USUAL) -> list[SubtaskScores]:
        return [SubtaskScores(f"s{i}", self.blocks(signal, how)) for i, signal in enumerate(signals)]


@dataclass(frozen=True)
class Scenario:
    name: str
    a: Sampling = USUAL
    b: Sampling = USUAL
    shared: float = 0.5
    rank: int = 8
    decades: float = 1
    tail: float = 3

    def world(self, edges: int, seed: int) -> World:
        return World(edges, seed, shared=self.shared, rank=self.rank, decades=self.decades, tail=self.tail)


SCENARIOS = (
    Scenario("equal noise"),
    Scenario("noise 1.5 against 4.5", Sampling(noise=1.5), Sampling(noise=4.5)),
    Scenario("n 25 against 200", Sampling(n=25), Sampling(n=200)),
    Scenario("scale 1 against 100", b=Sampling(scale=100)),
    Scenario("noise, n and scale unequal", Sampling(n=33, noise=4), Sampling(n=120, noise=2, scale=0.01)),
    Scenario("independent noise, 1 against 4", Sampling(noise=1), Sampling(noise=4), shared=0),
    Scenario("the same, on one scale", Sampling(noise=1), Sampling(noise=4), shared=0, decades=0),
    Scenario("the same, Cauchy signal", Sampling(noise=2), Sampling(noise=8), shared=0, decades=0, tail=1),
    Scenario("3 factors make 80% of the noise", Sampling(n=80), Sampling(n=80), shared=0.8, rank=3),
    Scenario("5 blocks", Sampling(blocks=5), Sampling(blocks=5)),
    Scenario("100 blocks of one example", Sampling(n=100, blocks=100), Sampling(n=100, blocks=100)),
)


@dataclass(frozen=True)
class Rates:
    false_alarms: float
    power: float
    pair_coverage: float
    stability_coverage: float
    ceiling: float
    fresh: float
    """The mean K between two samples of one circuit, which `ceiling` estimates."""

    @property
    def kept(self) -> bool:
        coverage = min(self.pair_coverage, self.stability_coverage)
        return self.false_alarms <= MOST_FALSE_ALARMS and self.power >= LEAST_POWER and coverage >= LEAST_COVERAGE


def significant(p_values: list[float | None]) -> float:
    return float(np.mean(np.array(p_values, dtype=np.float64) < LEVEL))


def coverage(estimates: list[Estimate]) -> float:
    """The share of intervals that hold the mean of all the estimates: their expectation at this n."""
    value, low, high = np.array([(e.value, e.low, e.high) for e in estimates], dtype=np.float64).T
    return float(np.mean((low <= value.mean()) & (value.mean() <= high)))


def calibrate(scenario: Scenario, trials: int, edges: int, seed: int = 0) -> Rates:
    """Each trial draws one circuit under both samplings, and a clearly different one under the second."""
    world = scenario.world(edges, seed)
    signal = world.signal()
    other = world.signal(signal, CLEARLY_DIFFERENT)
    plan = [(signal, scenario.a), (signal, scenario.b), (other, scenario.b)]
    null, real, equal, unequal, stabilities, ceilings = [], [], [], [], [], []
    for _ in range(trials):
        a, b, c = samples = [world.blocks(*step) for step in plan]
        measured = similarities([SubtaskScores(str(i), blocks) for i, blocks in enumerate(samples)])
        null.append(same_circuit_p(a, b))
        real.append(same_circuit_p(a, c))
        equal.append(measured.pair(0, 1))
        unequal.append(measured.pair(0, 2))
        stabilities.append(measured.stability())
        ceilings.append((noise_ceiling(a), noise_ceiling(b)))
    return Rates(
        significant(null),
        significant(real),
        min(coverage(equal), coverage(unequal)),
        coverage(stabilities),
        float(np.sqrt(np.prod(np.array(ceilings), axis=1)).mean()),
        float(np.mean(np.array([estimate.value for estimate in equal]))),
    )


def false_alarms_at_full_size(scenario: Scenario, trials: int, seed: int = 0) -> float:
    """With as many edges as a real model has, a small bias in the test becomes significant."""
    world = scenario.world(FULL_SIZE, seed)
    signal = world.signal()
    pairs = ((world.blocks(signal, scenario.a), world.blocks(signal, scenario.b)) for _ in range(trials))
    return significant([same_circuit_p(a, b) for a, b in pairs])


def recovery(trials: int, edges: int, seed: int = 0) -> float:
    """The share of trials that find exactly three planted families of four, each noisy in its own way."""
    world = World(edges, seed)
    samplings = [Sampling(n=160), Sampling(n=80, noise=2, scale=50), Sampling(n=320, noise=4), Sampling(noise=1)]
    planted = {tuple(f"{family}.{i}" for i in range(4)) for family in range(3)}
    hits = 0
    for _ in range(trials):
        common = world.signal()
        centres = [world.signal(common, 0.6) for _ in range(3)]
        subtasks = [
            SubtaskScores(f"{family}.{i}", world.blocks(world.signal(centre, 0.98), how))
            for family, centre in enumerate(centres)
            for i, how in enumerate(samplings)
        ]
        found = families(similarities(subtasks), [subtask.name for subtask in subtasks], alpha=0.6)
        hits += {tuple(family.members) for family in found} == planted
    return hits / trials


def group_rates(trials: int, edges: int, seed: int = 0) -> dict[str, tuple[float, float]]:
    """For each test between two sets of five subtasks: its false alarms, and its power."""
    world = World(edges, seed)
    signal = world.signal()
    other = world.signal(signal, CLEARLY_DIFFERENT)
    rows = []
    for _ in range(trials):
        a, b, c = (world.subtasks([one] * 5) for one in (signal, signal, other))
        quieter = world.subtasks([signal] * 5, replace(USUAL, noise=1.5))
        groups = compare_groups(a, b), compare_groups(a, c)
        first = similarities(a)
        conditions = [compare_stability(first, similarities(subtasks)) for subtasks in (b, quieter)]
        rows.append(
            {
                "groups, the paper's permutation test": [result.permutation_p for result in groups],
                "groups, block-level": [result.block_p for result in groups],
                "conditions, the paper's t-test": [result.t_test_p for result in conditions],
                "conditions, block-level": [result.block_p for result in conditions],
            }
        )
    return {
        test: (significant([row[test][0] for row in rows]), significant([row[test][1] for row in rows]))
        for test in rows[0]
    }


def settled(correlation: float, trials: int, edges: int, seed: int = 0) -> tuple[Counter[str], Counter[str]]:
    """The verdicts on a pair at n = 40; and, where that was too noisy, on fresh samples of the n advised."""
    world = World(edges, seed)
    signal = world.signal()
    signals = [signal, world.signal(signal, correlation)]

    def judged(n: int) -> Judgement:
        a, b = subtasks = world.subtasks(signals, Sampling(n=n))
        ceilings = noise_ceiling(a.blocks), noise_ceiling(b.blocks)
        p = same_circuit_p(a.blocks, b.blocks)
        pair = Evidence(similarity=similarities(subtasks).pair(0, 1), ceilings=ceilings, p_value=p, n=n)
        return judge([pair], ComparisonOptions().margin)[0]

    first = [judged(USUAL.n) for _ in range(trials)]
    second = [judged(judgement.n_needed) for judgement in first if judgement.n_needed]
    return Counter(j.verdict for j in first), Counter(j.verdict for j in second)


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure false alarms, power and coverage in simulation.")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--edges", type=int, default=3_000)
    arguments = parser.parse_args()
    trials, edges = arguments.trials, arguments.edges
    kept = True
    print("| scenario | false alarms | power | coverage, pair | coverage, stability | ceiling | its target |")
    print("| --- " * 7 + "|")
    for seed, scenario in enumerate(SCENARIOS):
        rates = calibrate(scenario, trials, edges, seed)
        shares = rates.false_alarms, rates.power, rates.pair_coverage, rates.stability_coverage
        columns = [scenario.name, *(f"{share:.1%}" for share in shares), f"{rates.ceiling:.2f}", f"{rates.fresh:.2f}"]
        print(f"| {' | '.join(columns)} |", flush=True)
        kept &= rates.kept
    print(f"\n| scenario, at {FULL_SIZE:,} edges | false alarms |\n| --- | --- |")
    for scenario in SCENARIOS:
        if scenario.shared == 0:
            false_alarms = false_alarms_at_full_size(scenario, trials // 4)
            print(f"| {scenario.name} | {false_alarms:.1%} |", flush=True)
            kept &= false_alarms <= MOST_FALSE_ALARMS
    print("\n| test | false alarms | power |\n| --- | --- | --- |")
    for test, (false_alarms, power) in group_rates(trials // 2, edges).items():
        print(f"| {test} | {false_alarms:.1%} | {power:.1%} |", flush=True)
        kept &= "block-level" not in test or (false_alarms <= MOST_FALSE_ALARMS and power >= LEAST_POWER)
    print("\n| correlation of the signals | different, alike, too noisy at n = 40 | at the n advised |")
    print("| --- " * 3 + "|")
    for correlation in (1, 0.9, 0.7):
        rounds = settled(correlation, trials // 4, edges)
        columns = [f"{counts['different']}, {counts['alike']}, {counts['too noisy']}" for counts in rounds]
        print(f"| {correlation} | {' | '.join(columns)} |", flush=True)
    recovered = recovery(trials // 4, edges)
    print(f"\nPlanted families were recovered exactly in {recovered:.1%} of {trials // 4} trials.")
    return 0 if kept and recovered >= LEAST_RECOVERY else 1


if __name__ == "__main__":
    raise SystemExit(main())
