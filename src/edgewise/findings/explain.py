"""The sentences of `explain`."""

from collections.abc import Iterator, Sequence

from edgewise.store.explanation import CircuitTest, Explanation, Predicted
from edgewise.text import and_list, counted

_SHOWN_CHARACTERS = 60
_WEAK = 1.0  # a difference in log-odds


def explanation_title(prompt: str, model: str) -> str:
    text = " ".join(prompt.split())
    end = text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]
    return f"{model} on “{end}”"


def explanation_findings(found: Explanation) -> Iterator[str]:
    yield _prediction(found)
    yield _contrast(found)
    if found.circuit.keeps is None:
        yield "The two prompts give the answer almost the same odds, so there is no difference for a circuit to keep."
    else:
        yield from _circuit(found)
    if found.neurons:
        first = [f"{each.name} at {each.token!r} ({each.effect:+.2f})" for each in found.neurons[:3]]
        yield f"The neurons of most effect are {and_list(first)}."


def explanation_notices(found: Explanation) -> Iterator[str]:
    difference = found.prompt.log_odds - found.contrast.log_odds
    mend = "Give a `--contrast` that leads to another answer."
    if found.circuit.keeps is None:
        yield mend
    elif difference < 0:
        yield (
            "The answer is likelier after the contrast, so the circuit is that of what the prompt does against it. "
            "To explain the answer itself, exchange the two."
        )
    elif difference < _WEAK or found.contrast.predictions[0].token == found.answer:
        yield f"The contrast hardly changes the answer, so this explains only how sure the model is of it. {mend}"
    if found.n_untried:
        yield f"The prompt is long, so {counted(found.n_untried, 'promising site')} at its early tokens went unpatched."


def percent(probability: float) -> str:
    """Precise enough to tell from 0% and from 100%."""
    if probability < 1e-5 or probability > 0.999:
        return "under 0.001%" if probability < 0.5 else "over 99.9%"
    return f"{probability:.1%}" if probability > 0.99 else f"{100 * probability:.2g}%"


def _prediction(found: Explanation) -> str:
    top, answer = found.prompt.predictions, f"{found.answer!r} ({percent(found.prompt.probability)})"
    if top[0].token == found.answer:
        return f"The model predicts {answer}, ahead of {_listed(top[1:3])}."
    return f"The answer is {answer}. The likeliest next tokens are {_listed(top[:3])}."


def _contrast(found: Explanation) -> str:
    other = found.contrast
    outcome = f"{found.answer!r} gets {percent(other.probability)}"
    if other.predictions[0].token != found.answer:
        outcome += f", and {_listed(other.predictions[:1])} leads"
    if found.swaps is None:
        return f"After the contrast, {outcome}."
    swaps = and_list([f"{old!r} for {new!r}" for old, new in found.swaps])
    return f"The default contrast swaps {swaps}. Then {outcome}."


def _circuit(found: Explanation) -> Iterator[str]:
    whole, drawn = found.circuit, found.sizes[0]
    yield (
        f"Run alone, a circuit of {counted(whole.size, 'site')} (nodes at tokens) keeps {_share(whole.keeps)} of that "
        f"change in log-odds. Its knockout removes {_share(whole.removes)}.{_strongest(drawn, whole)}"
    )


def _strongest(drawn: CircuitTest, whole: CircuitTest) -> str:
    if drawn.size == whole.size:
        return ""
    return f" Its top {drawn.size} keep {_share(drawn.keeps)} and remove {_share(drawn.removes)}."


def _share(value: float | None) -> str:
    return f"{round(100 * (value or 0))}%"


def _listed(predictions: Sequence[Predicted]) -> str:
    return and_list([f"{each.token!r} ({percent(each.probability)})" for each in predictions])
