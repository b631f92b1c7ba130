"""What summary.json holds for `explain`. Effects are in the answer's log-odds."""

from typing import Any

from edgewise.records import IfPresent, Record
from edgewise.store.summaries import ModelRecord, Summary


class Predicted(Record):
    token: str
    probability: float


class Reading(Record):
    """One of the two prompts, and what the model makes of it."""

    text: str
    tokens: list[str]
    """With those of the answer that are read too."""
    predictions: list[Predicted]
    """The likeliest next tokens."""
    reply: Predicted
    """The greedy continuation, to the answer's end or to the first token that is not the answer's."""
    probability: float
    """Of the whole answer."""
    log_odds: float


class Effects(Record):
    effect: float
    """The mean of the next two. It is above 0 for what helps the answer."""
    lost: float
    """When the prompt's run is given the contrast's output there."""
    restored: float | None
    """When the contrast's run is given the prompt's. None if the token has no counterpart of its own."""


class NodeAt(Record):
    name: str
    position: int
    """Among the prompt's `tokens`."""


class ExplainedSite(Effects, NodeAt):
    token: str
    """The text of the token at which it is patched."""
    layer: int
    direct: float
    """The effect of its edge into the logits alone."""
    promotes: list[str]
    """The plausible tokens whose logits it raises most. `suppresses` are those that it lowers most."""
    suppresses: list[str]


class ExplainedEdge(Effects):
    source: NodeAt
    target: NodeAt


class CircuitTest(Record):
    """The shares are of the difference between the two prompts' log-odds, and are None if there is hardly any."""

    size: int
    keeps: float | None
    """When it runs alone, with every other site's output from the contrast."""
    removes: float | None
    """When it is knocked out, with its own sites' outputs from the contrast."""
    log_odds_alone: float
    log_odds_knocked_out: float


class SiteCircuit(CircuitTest):
    sites: list[tuple[str, int]]
    """Each node's name, and its token's position."""
    layers: list[int]
    """Of each site."""


class Explanation(Record):
    answer: str
    """The text that is explained."""
    prompt: Reading
    contrast: Reading
    swaps: list[tuple[str, str]] | None
    """For the default contrast, each token of the prompt that it replaces, and its stand-in."""
    lowered: Predicted
    """The next token from which the contrast takes most, with the probability that it takes."""
    nodes: list[ExplainedSite]
    """Each node of `sites` once, where its effect is largest."""
    sites: list[ExplainedSite]
    """Those that are drawn. Both lists start with the largest effect, whatever its sign."""
    edges: list[ExplainedEdge]
    """The strongest between the drawn sites, and into them from the tokens that differ."""
    circuit: SiteCircuit
    """The first circuit that keeps 80% to 120% of the difference between the two prompts."""
    sizes: list[CircuitTest]
    """Each circuit that was run. The first is the drawn one, and the last is `circuit`."""
    n_sites: int
    """How many sites the prompt has."""
    n_untried: int
    """How many promising ones were not patched, since the prompt is long."""
    neurons: IfPresent[list[ExplainedSite]] = None
    """With `--neurons`, those of most effect, each at one token."""


class ExplanationSummary(Explanation, Summary):
    arguments: dict[str, Any]
    model: ModelRecord
