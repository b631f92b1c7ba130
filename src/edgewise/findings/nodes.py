"""What a node does, and how two subtasks' circuits differ in what their nodes do."""

import math
import re
from collections.abc import Iterator, Sequence

from edgewise.stats.descriptions import FIRST_TOKEN, Described, NodeDescription, Place, Writing, own_nodes
from edgewise.stats.estimates import Interval
from edgewise.stats.results import PairTest
from edgewise.text import and_list

_MOST = 0.6
"""What holds in this share of the examples is said to hold."""
_LEAST_LOGITS, _LEAST_ATTENTION, _LEAST_GAP, _LEAST_SHARE = 0.02, 0.1, 0.1, 0.005


def node_sentences(node: NodeDescription) -> str:
    return f"{role_sentence(node)} {effect_sentence(node)}".strip()


def role_sentence(node: NodeDescription) -> str:
    """Such as "a9.h9 acts at the last token, attends to IO, and promotes the answer"."""
    if node.share and abs(node.share.value or 0.0) < _LEAST_SHARE and abs(node.direct) < _LEAST_LOGITS:
        return f"{node.node} does next to nothing here."
    clauses = [*_where(node), *_reading(node), *_writing(node)]
    if not clauses:
        return ""
    *first, last = clauses
    return f"{node.node} {', '.join(first)}{', and ' if first else ''}{last}."


def effect_sentence(node: NodeDescription) -> str:
    effect = node.effect.value or 0.0
    bounds = "" if node.effect.low is None else f"95% interval {node.effect.low:z.2f} to {node.effect.high:z.2f}, on "
    share = f", which is {node.share.value:z.0%} of the corruption's effect" if node.share else ""
    examples = f"{node.n:,} example{'s' * (node.n != 1)}"
    text = (
        f"Patched whole, {node.node} has an effect of {effect:+z.2f} logits on the answer ({bounds}{examples}){share}."
    )
    if abs(node.direct) > 10 * _LEAST_LOGITS and (left := effect / node.direct) < 0.5:
        undone = "make up for most of that" if left > 0 else "more than make up for that"
        text += f" Its direct effect is {node.direct:+.2f}, and later nodes {undone}."
    return text


def place_text(place: Place) -> str:
    name, token = place.name, f"{'' if place.is_fixed else 'such as '}{place.token!r}"
    if name in (FIRST_TOKEN, "last token", "−1"):
        return f"the {FIRST_TOKEN if name == FIRST_TOKEN else 'last token'}"
    if name[0] in "−+" and name[1:].isdecimal():
        where = f"position {name}" if name[0] == "−" else f"token {name[1:]} of the answer"
        return f"{where} ({token})"
    if name in ("earlier", "later", "other tokens"):
        return f"the {name.removesuffix(' tokens')} tokens ({token})"
    word, _, span = name.partition(" ")
    if word in ("before", "after", "between"):
        return f"the tokens {word} {_with_article(span)} ({token})"
    return f"{_with_article(name)} ({token})"


def _with_article(span: str) -> str:
    """Such as "the subject", but "S2" and "swap 1"."""
    is_noun = span.islower() and not span[-1].isdigit() and not span.startswith("the ")
    return f"the {span}" if is_noun else span


def _where(node: NodeDescription) -> Iterator[str]:
    """A place is named only if the patch there alone bears the estimate out."""
    if not (node.places and node.effect_there):
        return
    whole, there = node.effect.value or 0.0, node.effect_there.value or 0.0
    if node.places[0].share >= _MOST and abs(whole - there) <= max(abs(whole) / 2, _LEAST_LOGITS):
        yield f"acts at {place_text(node.places[0])}"
    else:
        yield f"acts at several places, most of all at {place_text(node.places[0])}"


def _reading(node: NodeDescription) -> Iterator[str]:
    """A head rests on the first token when it has nothing to read, so that is not named."""
    read = [each for each in node.attention if each.name != FIRST_TOKEN and each.share >= _LEAST_ATTENTION]
    back, share = node.distances[0] if node.distances else (0, 0.0)
    if back <= 1 and share >= max(_LEAST_ATTENTION, 0.9 * read[0].share if read else 0):
        is_span = back == 1 and read and not read[0].is_fixed and read[0].share >= 0.9 * share
        token = "the token before" if back else "that token itself"
        yield f"gives {share:.0%} of its attention there to {token}" + (f", {place_text(read[0])}" if is_span else "")
    elif read:
        second = [f" and {p.share:.0%} to {place_text(p)}" for p in read[1:2] if p.share > read[0].share / 2]
        yield f"gives {read[0].share:.0%} of its attention there to {place_text(read[0])}{''.join(second)}"


def _writing(node: NodeDescription) -> Iterator[str]:
    way = "" if node.is_direct else "through later nodes "
    raised, lowered = node.promotes, node.suppresses
    if not raised.tokens or max(abs(each.change) for each in (*raised.tokens, *lowered.tokens)) < _LEAST_LOGITS:
        return
    if raised.answer < _MOST <= min(lowered.answer, lowered.wrong_answer):
        yield f"{way}suppresses both the answer and the wrong answer"
        return
    for verb, writing, whose, share in (
        ("promotes", raised, "the answer", raised.answer),
        ("suppresses", lowered, "the answer", lowered.answer),
        ("suppresses", lowered, "the wrong answer", lowered.wrong_answer),
        ("promotes", raised, "the wrong answer", raised.wrong_answer),
    ):
        if share >= _MOST:
            usual = _usual(writing) if node.places else ""  # a classifier has no places, and its answer is a class
            yield f"{way}{verb} {whose}" + (f", with tokens such as {usual}" if usual else "")
            return
    for verb, writing in ("promotes", raised), ("suppresses", lowered):
        if usual := _usual(writing):
            yield f"{way}{verb} {usual}"
            return
    yield from (way + clause for clause in _both_ways(raised, lowered))


def _both_ways(raised: Writing, lowered: Writing) -> Iterator[str]:
    """A node for plural verbs promotes them where the prompt is plural, and suppresses them where its corruption is."""
    down = {each.token: each.examples for each in lowered.tokens}
    if both := [each for each in raised.tokens if each.examples + down.get(each.token, 0) >= _MOST][:3]:
        up = both[0]
        helps = raised.answer >= _MOST * up.examples and lowered.answer <= (1 - _MOST) * down[up.token]
        tokens = and_list([repr(each.token) for each in both])
        where, them = "where that helps the answer" if helps else "in some examples", "them" if both[1:] else "it"
        yield f"promotes {tokens} {where} (and suppresses {them} elsewhere)"


def _usual(writing: Writing) -> str:
    """Tokens that depend on the example, as a copied name does, are not named."""
    tokens = [repr(each.token) for each in writing.tokens if each.examples >= _MOST][:3]
    return and_list(tokens) if tokens else ""


def writer_findings(described: Sequence[Described]) -> Iterator[str]:
    """Of the task's largest nodes, or its first subtask's, the one that adds most to the answer's lead directly."""
    nodes = [node for each in described[:1] for node in each.nodes if node.direct > _LEAST_LOGITS]
    nodes = [node for node in nodes if not re.fullmatch(r"n\d+[am]", node.node)]  # a norm passes on the whole stream
    if nodes and (role := role_sentence(writer := max(nodes, key=lambda node: node.direct))):
        among = "the largest nodes" + (f" in {name}" if (name := described[0].subtask) is not None else "")
        lead = f"{writer.node} adds most to the answer's lead directly, {writer.direct:.2f} logits"
        yield f"Of {among}, {lead}. {role}"


def difference_findings(different: Sequence[PairTest], described: Sequence[Described]) -> Iterator[str]:
    """For the first pair that has one, a node of each side whose exact effect is surely larger there."""
    known = {(each.subtask, node.node): node for each in described for node in each.nodes}
    for test in different:
        sentences = []
        for side, other in zip(test.sides, reversed(test.names), strict=True):
            both = ((known.get((side.subtask, node)), known.get((other, node))) for node in own_nodes(side.edges))
            clear = [(a, b) for a, b in both if a and b and a.share and b.share and _is_larger(a.share, b.share)]
            for own, there in clear[:1]:
                assert own.share and there.share
                sentences.append(
                    f"Patching {own.node} does {own.share.value:.0%} of the corruption's harm to {side.subtask}, and "
                    f"{there.share.value:z.0%} to {other}."
                )
                if role := role_sentence(own):
                    sentences.append(f"In {side.subtask}, {role}")
        if sentences:
            yield " ".join([f"This is how {and_list(test.names)} differ.", *sentences])
            return


def _is_larger(a: Interval, b: Interval) -> bool:
    if a.value is None or b.value is None or a.low is None or b.high is None:
        return False
    return a.value - b.value > max(math.hypot(a.value - a.low, b.high - b.value), _LEAST_GAP) and a.low > 0
