"""What a node does, from what patching it gave on single examples. methods/nodes.py defines the figures."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, mode
from typing import NamedTuple

import numpy as np

from edgewise.records import IfPresent, Record
from edgewise.stats.estimates import Floats, Interval, StandardError

FIRST_TOKEN = "first token"
_MOST_TOKENS, _MOST_PLACES, _MOST_DISTANCES, _LEAST_SHARE = 8, 6, 3, 0.02


class TokenChange(NamedTuple):
    token: str
    change: float
    """The mean that the node adds to its logit, on the examples where it is among the node's top tokens."""
    examples: float
    """The share of such examples."""


class Place(NamedTuple):
    """A span, a part of the prompt, or an offset from its end."""

    name: str
    share: float
    token: str
    """Its commonest token, among those that count most towards the `share`."""
    is_fixed: bool
    """Whether most examples have that token there."""


class Writing(Record):
    """The tokens whose logits a node raises most, or those that it lowers most."""

    tokens: list[TokenChange]
    answer: float
    """The share of examples in which the answer is one of them."""
    wrong_answer: float


class NodeDescription(Record):
    node: str
    n: int
    effect: Interval
    """How far the answer's lead falls when the node is patched whole, in logits."""
    share: IfPresent[Interval] = None
    """The effect over that of the whole corruption, if that surely lowers the lead."""
    direct: float
    """The effect of patching it for the output alone."""
    is_direct: bool
    """Whether its tokens are those that it writes to the output, rather than those that follow from patching it."""
    promotes: Writing
    suppresses: Writing
    places: list[Place]
    """Where it acts, as shares of the first-order effects' sizes, from the largest down."""
    effect_there: IfPresent[Interval] = None
    """The exact effect of patching it at the first of those alone."""
    attention: list[Place]
    """For a head, what it attends to from there."""
    distances: list[tuple[int, float]]
    """The same attention, by how many tokens back it goes."""


class Described(Record):
    subtask: str | None
    """None for the whole task."""
    nodes: list[NodeDescription]


class Named(NamedTuple):
    """For each token of one example, the name of its place and its text."""

    places: Sequence[str]
    tokens: Sequence[str]


class TopTokens(NamedTuple):
    """One example's most promoted tokens, or its most suppressed."""

    changes: Mapping[str, float]
    has_answer: bool
    has_wrong_answer: bool


@dataclass
class Measured:
    """One node on one example. A vector has a number for each of the example's tokens."""

    effect: float = 0
    direct: float = 0
    effect_there: float = 0
    tokens: dict[bool, Sequence[TopTokens]] = field(default_factory=dict)
    """The promoted and the suppressed, by whether they are written directly."""
    by_token: Floats | None = None
    pattern: Floats | None = None
    """It ends at the query."""


def acts_directly(effect: float, direct: float) -> bool:
    """Whether a node is better described by what it writes to the output than by what follows from patching it."""
    return abs(direct) >= abs(effect) / 2


def own_nodes(edges: Sequence[str]) -> list[str]:
    """The few nodes that most of a subtask's own `edges` start from. An edge counts for less the lower it ranks."""
    weights = defaultdict[str, float](float)
    for rank, edge in enumerate(edges, 1):
        weights[edge.partition("->")[0]] += 1 / rank
    return sorted((node for node in weights if not node.startswith("input")), key=lambda node: -weights[node])[:3]


def describe_node(node: str, measured: Sequence[Measured], named: Sequence[Named], gaps: Floats) -> NodeDescription:
    """`gaps` is how far the whole corruption lowers each example's lead. The examples are independent."""
    effects, direct = np.array([each.effect for each in measured]), fmean(each.direct for each in measured)
    is_direct, gap = acts_directly(float(effects.mean()), direct), _mean(gaps)
    places = places_of([each.by_token for each in measured], named)
    is_gap_sure = (gaps.mean() if gap.low is None else gap.low) > 0
    ratio = effects.mean() / gaps.mean() if is_gap_sure else np.nan
    patterns = [each.pattern for each in measured]
    return NodeDescription(
        node=node,
        n=len(measured),
        effect=_mean(effects),
        share=_mean(ratio + (effects - ratio * gaps) / gaps.mean()) if is_gap_sure else None,
        direct=_short(direct),
        is_direct=is_direct,
        promotes=_writing([each.tokens[is_direct][0] for each in measured]),
        suppresses=_writing([each.tokens[is_direct][1] for each in measured]),
        places=places,
        effect_there=_mean(np.array([each.effect_there for each in measured])) if places else None,
        attention=_attended(patterns, named),
        distances=_distances([each for each in patterns if each is not None]),
    )


def places_of(by_token: Sequence[Floats | None], named: Sequence[Named]) -> list[Place]:
    """Where a node acts. Its effects add up within an example's place, and their sizes are averaged over examples."""
    sizes, tokens = _by_place(by_token, named)
    return _largest(sizes, tokens, sum(sizes.values()))


def _attended(patterns: Sequence[Floats | None], named: Sequence[Named]) -> list[Place]:
    """Heads rest on the first token, so that is a place of its own unless it differs between examples."""
    if len({each.tokens[0] for each in named if each.tokens}) == 1:
        named = [Named([FIRST_TOKEN, *each.places[1:]], each.tokens) for each in named]
    return _largest(*_by_place(patterns, named), sum(each is not None for each in patterns))


def _by_place(
    vectors: Sequence[Floats | None], named: Sequence[Named]
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Each place's summed size, and its largest token in each example."""
    sizes, tokens = defaultdict[str, float](float), defaultdict[str, list[str]](list)
    for vector, (places, texts) in zip(vectors, named, strict=True):
        for name in dict.fromkeys(() if vector is None else places[: len(vector)]):
            assert vector is not None
            at = np.flatnonzero(np.array(places[: len(vector)]) == name)
            sizes[name] += abs(vector[at].sum())
            tokens[name].append(texts[at[np.abs(vector[at]).argmax()]])
    return sizes, tokens


def _largest(sizes: Mapping[str, float], tokens: Mapping[str, list[str]], total: float) -> list[Place]:
    def place(name: str, size: float) -> Place:
        token = mode(tokens[name])
        return Place(name, _short(size / total), token, 2 * tokens[name].count(token) > max(len(tokens[name]), 2))

    largest = sorted(sizes.items(), key=lambda item: -item[1])[:_MOST_PLACES]
    return [place(name, size) for name, size in largest if size > _LEAST_SHARE * total]


def _distances(patterns: Sequence[Floats]) -> list[tuple[int, float]]:
    """The first token is left out, since it lies at one distance in all the prompts of one length."""
    means = np.zeros(max(map(len, patterns), default=0))
    for pattern in patterns:
        means[: len(pattern) - 1] += pattern[:0:-1] / len(patterns)
    largest = np.argsort(-means, kind="stable")[:_MOST_DISTANCES].tolist()
    return [(back, _short(means[back])) for back in largest if means[back] > _LEAST_SHARE]


def _writing(examples: Sequence[TopTokens]) -> Writing:
    changes = defaultdict[str, list[float]](list)
    for example in examples:
        for token, change in example.changes.items():
            changes[token].append(change)
    largest = sorted(changes.items(), key=lambda item: -abs(sum(item[1])))[:_MOST_TOKENS]
    return Writing(
        tokens=[TokenChange(token, _short(fmean(own)), _short(len(own) / len(examples))) for token, own in largest],
        answer=_share(each.has_answer for each in examples),
        wrong_answer=_share(each.has_wrong_answer for each in examples),
    )


def _mean(values: Floats) -> Interval:
    if (n := len(values)) < 2:
        return Interval(value=_short(values.mean()))
    found = StandardError([(values - values.mean()) / np.sqrt(n * (n - 1))]).interval(float(values.mean()))
    return Interval(**{name: _short(getattr(found, name)) for name in Interval.model_fields})


def _share(flags: Iterable[bool]) -> float:
    return _short(fmean(flags))


def _short(value: float) -> float:
    """A few examples support no more digits, and a summary holds thousands of these."""
    return float(f"{value:.4g}")
