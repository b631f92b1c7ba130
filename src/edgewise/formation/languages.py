"""The two languages: samples, their true next-token distributions, and their exact entropy.

A sequence is BOS and then `context` tokens. Position t reads token t and predicts token t + 1. An annotation at t, such
as the depth, describes the state after token t. The entropy is the least mean loss that a model can expect.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import entr

from edgewise.models.loading.attention_only import BOS, SPECIAL
from edgewise.options.commands import TrainingOptions
from edgewise.tasks.builtin.completions import BRACKETS, SYMBOLS

FIRST_SYMBOL = len(SPECIAL)
"""The token id of the first symbol. Bracket type i opens with FIRST_SYMBOL + 2i, and closes with the next id."""

Tokens = Int[np.ndarray, "row token"]
Annotation = Int[np.ndarray, "row position"]
Distribution = Float[np.ndarray, "row position vocab"]
AttentionTargets = dict[str, Bool[np.ndarray, "row query key"]]
"""For each attention score, the keys that count towards it. A query that has none is left out of its mean."""


@dataclass(frozen=True, eq=False)
class DyckSample:
    tokens: Tokens
    depth: Annotation
    opener: Annotation
    """The position of the innermost open bracket, or 0 at depth 0."""
    language: "Dyck"

    @property
    def distance(self) -> Annotation:
        """From the innermost open bracket to the token that is predicted, or 0 at depth 0."""
        return np.where(self.depth > 0, np.arange(self.depth.shape[1]) + 1 - self.opener, 0)

    @property
    def type(self) -> Annotation:
        """The type of the innermost open bracket, or −1 at depth 0."""
        return np.where(self.depth > 0, (np.take_along_axis(self.tokens, self.opener, 1) - FIRST_SYMBOL) // 2, -1)

    def distribution(self) -> Distribution:
        k, p_open = self.language.k, self.language.p_open_by_depth[self.depth][..., None]
        truth = np.zeros((*self.depth.shape, FIRST_SYMBOL + 2 * k))
        truth[..., FIRST_SYMBOL::2] = p_open / k
        truth[..., FIRST_SYMBOL + 1 :: 2] = (1 - p_open) * (self.type[..., None] == np.arange(k))
        return truth

    def targets(self) -> AttentionTargets:
        read, pos = self.tokens[:, :-1], np.arange(self.depth.shape[1])
        closes_next = (self.tokens[:, 1:] % 2 != FIRST_SYMBOL % 2)[..., None]
        predicting = {
            "bracket_match": closes_next & (self.opener[..., None] == pos),
            "type_match": closes_next & (read[:, None] == self.tokens[:, 1:, None] - 1) & (pos <= pos[:, None]),
        }
        at_closing = {name: np.pad(keys[:, :-1], ((0, 0), (1, 0), (0, 0))) for name, keys in predicting.items()}
        return at_closing | {f"{name}_predicting": keys for name, keys in predicting.items()}


@dataclass(frozen=True)
class Dyck:
    k: int
    m: int
    context: int
    p_open: float = 0.5

    @property
    def name(self) -> str:
        return f"Dyck-({self.k}, {self.m})"

    @property
    def symbols(self) -> str:
        return "".join(BRACKETS[: self.k])

    @property
    def p_open_by_depth(self) -> np.ndarray:
        return np.array([1.0, *[self.p_open] * (self.m - 1), 0.0])

    def sample(self, rng: np.random.Generator, rows: int) -> DyckSample:
        p_open = self.p_open_by_depth
        coins, types = rng.random((self.context, rows)), rng.integers(self.k, size=(self.context, rows))
        tokens = np.full((self.context + 1, rows), BOS)
        depths, openers = np.zeros((2, self.context + 1, rows), dtype=np.int64)
        stack, row = np.zeros((self.m + 2, rows), dtype=np.int64), np.arange(rows)
        for t in range(self.context):
            opens = coins[t] < p_open[depths[t]]
            tokens[t + 1] = np.where(opens, FIRST_SYMBOL + 2 * types[t], tokens[openers[t], row] + 1)
            stack[depths[t] + 1, row] = t + 1  # above the top, where it is read only if a bracket opens
            depths[t + 1] = depths[t] + 2 * opens - 1
            openers[t + 1] = stack[depths[t + 1], row]
        return DyckSample(tokens.T.copy(), depths[:-1].T, openers[:-1].T, self)

    def entropy(self) -> float:
        """The entropy at a position depends on its depth alone."""
        p_open = self.p_open_by_depth
        return float(self.depth_shares() @ (entr(p_open / self.k) * self.k + entr(1 - p_open)))

    def depth_shares(self) -> np.ndarray:
        """The expected share of positions at each depth. The depth is a Markov chain."""
        p_open = self.p_open_by_depth
        moves = np.diag(p_open[:-1], 1) + np.diag(1 - p_open[1:], -1)
        current, total = np.eye(self.m + 1)[0], np.zeros(self.m + 1)
        for _ in range(self.context):
            total, current = total + current, current @ moves
        return total / self.context


@dataclass(frozen=True, eq=False)
class InductionSample:
    tokens: Tokens
    period: np.ndarray  # of each row
    language: "Induction"

    def distribution(self) -> Distribution:
        """Each period's prediction, weighted by how likely it makes the tokens so far."""
        size, symbols = len(self.language.symbols), self.tokens[:, 1:] - FIRST_SYMBOL
        rows, context = symbols.shape
        periods = np.array(self.language.periods)
        truth, weights = np.zeros((rows, context, FIRST_SYMBOL + size)), np.ones((rows, len(periods))) / len(periods)
        for t in range(context):
            copied = np.eye(size)[symbols[:, np.maximum(t - periods, 0)]]
            predicted = np.where((periods <= t)[:, None], copied, 1 / size)  # [row, period, symbol]
            truth[:, t, FIRST_SYMBOL:] = np.einsum("rp,rps->rs", weights, predicted)
            weights = weights * predicted[np.arange(rows), :, symbols[:, t]]
            weights /= weights.sum(1, keepdims=True)
        return truth

    @property
    def repeats(self) -> Bool[np.ndarray, "row position"]:
        """Whether the token that is read repeats the one a period before it."""
        return np.asarray(np.arange(self.tokens.shape[1] - 1) > self.period[:, None])

    def targets(self) -> AttentionTargets:
        pos = np.arange(self.tokens.shape[1] - 1)
        return {"induction": self.repeats[..., None] & (pos[:, None] - pos == self.period[:, None, None] - 1)}


@dataclass(frozen=True)
class Induction:
    """A period is drawn, then that many independent symbols, which repeat to the end."""

    symbols: str
    periods: tuple[int, ...]
    context: int
    name = "induction"

    def sample(self, rng: np.random.Generator, rows: int) -> InductionSample:
        period = rng.choice(self.periods, rows)
        cycle = FIRST_SYMBOL + rng.integers(len(self.symbols), size=(rows, max(self.periods)))
        tokens = np.take_along_axis(cycle, np.arange(self.context) % period[:, None], 1)
        return InductionSample(np.insert(tokens, 0, BOS, 1), period, self)

    def entropy(self) -> float:
        """A sequence whose shortest period is q can come from any multiple of q, and from no other period.

        That is Fine and Wilf's theorem, which holds since no period is over half the context.
        """
        size, total = len(self.symbols), 0.0
        shortest: dict[int, int] = {}  # how many sequences have each shortest period
        for q in range(1, max(self.periods) + 1):
            shortest[q] = size**q - sum(n for divisor, n in shortest.items() if q % divisor == 0)
            if relative := sum(size ** (q - p) for p in self.periods if p % q == 0) / len(self.periods):
                total += shortest[q] / size**q * relative * (q * math.log(size) - math.log(relative))
        return total / self.context


Language = Dyck | Induction


def language_for(training: TrainingOptions) -> Language:
    if training.language == "dyck":
        return Dyck(training.k, training.m, training.context, training.p_open)
    return Induction(SYMBOLS[: training.symbols], training.periods, training.context)


def is_withheld(training: TrainingOptions, sample: DyckSample) -> Bool[np.ndarray, "row position"]:
    """Marks every prediction in a withheld state. Leaving out only the closing brackets would teach that none comes."""
    chosen = np.isin(sample.depth, training.withhold_depths) | np.isin(sample.distance, training.withhold_distances)
    return np.asarray(chosen & (sample.depth > 0))
