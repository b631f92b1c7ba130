"""The sentences of `explain`."""

import re
from collections.abc import Iterator, Sequence

from edgewise.store.explanation import ExplainedSite, Explanation, Predicted
from edgewise.text import and_list, counted

_SHOWN_CHARACTERS = 80
_WEAK = 1.0  # a difference in log-odds
_WORTH_NAMING = 0.05  # a node's effect, as a share of the largest
_WORTH_EXPLAINING = 0.01  # the probability that a contrast takes from a token


def explanation_title(prompt: str, model: str) -> str:
    text = " ".join(prompt.split())
    end = text if len(text) <= _SHOWN_CHARACTERS else "…" + re.sub(r"^\S{0,20} ", "", text[-_SHOWN_CHARACTERS:])
    return f"{model} on “{end}”"


def explanation_findings(found: Explanation) -> Iterator[str]:
    yield _prediction(found)
    fault = _fault_of_contrast(found)
    yield f"{_contrast(found)} {fault} {_mend(found)}" if fault else _contrast(found)
    if (circuit := found.circuit).keeps is None:
        return
    yield _strongest(found.nodes)
    yield (
        f"Run alone, a circuit of {counted(circuit.size, 'site')} (nodes at tokens) keeps {share(circuit.keeps)} of "
        f"the change in log-odds. Its knockout removes {share(circuit.removes)}."
    )
    if found.neurons:
        yield f"The neurons of most effect are {_with_effects(found.neurons[:3])}."


def explanation_notices(found: Explanation) -> Iterator[str]:
    if found.n_untried:
        yield f"The prompt is long, so {counted(found.n_untried, 'promising site')} at its early tokens went unpatched."


def percent(probability: float) -> str:
    """Precise enough to tell from 0% and from 100%."""
    if probability < 1e-5 or probability > 0.999:
        return "under 0.001%" if probability < 0.5 else "over 99.9%"
    return f"{probability:.1%}" if probability > 0.99 else f"{100 * probability:.2g}%"


def share(value: float | None) -> str:
    return f"{round(100 * (value or 0))}%"


def _prediction(found: Explanation) -> str:
    top, answer = found.prompt.predictions, f"{found.answer!r} ({percent(found.prompt.probability)})"
    if found.prompt.reply.token != found.answer:
        return f"The answer is {answer}. The likeliest next tokens are {_listed(top[:3])}."
    if top[0].token == found.answer:
        return f"The model predicts {answer}, ahead of {_listed(top[1:3])}."
    return f"The model predicts {answer}, which takes several tokens."


def _contrast(found: Explanation) -> str:
    before, after = found.prompt.reply, found.contrast.reply
    outcome = f"{found.answer!r} gets {percent(found.contrast.probability)}"
    if after.token == found.answer:
        outcome += ", and still leads" if before.token == found.answer else ", and leads"
    elif after.token != before.token:
        outcome += f", and {_listed([after])} leads"
    if found.swaps is None:
        return f"After the contrast, {outcome}."
    swaps = and_list([f"{old!r} for {new!r}" for old, new in found.swaps])
    return f"The default contrast swaps {swaps}. Then {outcome}."


def _fault_of_contrast(found: Explanation) -> str | None:
    difference = found.prompt.log_odds - found.contrast.log_odds
    if found.circuit.keeps is None:
        return "The two prompts give the answer almost the same odds, so there is no difference to explain."
    if difference < 0:
        return "The answer is likelier after the contrast, so this explains what the prompt does against it."
    if difference < _WEAK or found.contrast.reply.token == found.answer:
        return "So this explains only how sure the model is of the answer."
    return None


def _mend(found: Explanation) -> str:
    token, is_given = found.lowered.token, found.swaps is None
    if is_given and found.lowered.probability >= _WORTH_EXPLAINING and not found.answer.startswith(token):
        return f"The contrast takes most from {token!r}, so give that as the `--answer`."
    return "Give a `--contrast` that leads to another answer."


def _strongest(nodes: Sequence[ExplainedSite]) -> str:
    named = [node for node in nodes if abs(node.effect) >= _WORTH_NAMING * abs(nodes[0].effect)]
    helping, hurting = [node for node in named if node.effect > 0][:2], [node for node in named if node.effect < 0][:1]
    clauses = [f"{_with_effects(helping)} {'helps' if len(helping) == 1 else 'help'} most"] if helping else []
    return ", and ".join(clauses + [f"{_with_effects([node])} works against the answer" for node in hurting]) + "."


def _with_effects(sites: Sequence[ExplainedSite]) -> str:
    return and_list([f"{each.name} at {each.token!r} ({each.effect:+.2f})" for each in sites])


def _listed(predictions: Sequence[Predicted]) -> str:
    return and_list([f"{each.token!r} ({percent(each.probability)})" for each in predictions])
