"""How a problem becomes a prompt: the instruction, the shots, then the question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgewise.errors import EdgewiseError
from edgewise.options.fields import checked_value
from edgewise.tasks.examples import Example, Item, Problem, question_of, text_tuple, with_answers

STYLES = ("zero-shot", "few-shot", "chain-of-thought")
SLOT = "{question}"
DEFAULT_SHOTS = 3

# The layout of BIG-Bench Hard (Suzgun et al. 2023).
QA_TEMPLATE = "Q: {question}\nA:"
QA_SEPARATOR = "\n\n"
THINK = "Let's think step by step."
CONCLUDE = "So the answer is"


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """What is put around each question. The default adds nothing."""

    instruction: str = ""
    template: str = SLOT
    """Holds `{question}` once. Any other braces are text."""
    separator: str = "\n"
    """Goes between the instruction, each shot and the question."""
    style: str = "zero-shot"
    shots: int | None = None
    """How many solved problems go before the question. By default all of `worked`, or else 3."""
    worked: Sequence[Problem] = ()
    """Fixed shots. Without them, shots are drawn anew for each example from its own subtask."""
    choices: tuple[str, ...] = ()
    """Every possible answer, where there are few. Grading then finds one inside a longer reply."""
    forced: bool = False
    """The reply is one token: the likeliest of the `choices`, or with none, of the answer and the wrong answer."""

    def __post_init__(self) -> None:
        for name in ("instruction", "template", "separator"):
            if not isinstance(getattr(self, name), str):
                raise EdgewiseError(f"The {name} must be a string, not {getattr(self, name)!r}.")
        if self.template.count(SLOT) != 1:
            raise EdgewiseError(f"The template must hold {SLOT} exactly once, and {self.template!r} does not.")
        if self.style not in STYLES:
            raise EdgewiseError(f"Unknown prompting style {self.style!r}. Choose from {', '.join(STYLES)}.")
        if not isinstance(self.worked, Sequence) or not all(isinstance(p, Problem) for p in self.worked):
            raise EdgewiseError("The worked examples must be a list of Problems.")
        object.__setattr__(self, "worked", tuple(self.worked))
        object.__setattr__(self, "choices", text_tuple("The choices", self.choices))
        object.__setattr__(self, "forced", checked_value("forced", self.forced, bool))
        if self.forced and self.reasons:
            raise EdgewiseError("A forced reply leaves no room for a chain of thought.")
        if self.shots is not None:
            self._check_shots(self.shots)
        preamble(self, self.worked[: shot_count(self)])  # refuses worked examples that lack their reasoning

    def _check_shots(self, shots: int) -> None:
        if not isinstance(shots, int) or isinstance(shots, bool) or shots < 0:
            raise EdgewiseError(f"shots must be a whole number, 0 or more, not {shots!r}.")
        if self.style == "zero-shot" and shots:
            raise EdgewiseError(f"A zero-shot prompt cannot have {shots} shots. Set the style to few-shot.")
        if self.style != "zero-shot" and not shots:
            raise EdgewiseError(f"A {self.style} prompt needs at least one shot. For none, choose zero-shot.")
        if self.worked and shots > len(self.worked):
            raise EdgewiseError(f"{shots} shots were asked for, but there are only {len(self.worked)} worked examples.")

    @property
    def reasons(self) -> bool:
        return self.style == "chain-of-thought"

    @property
    def stop(self) -> tuple[str, ...]:
        """Stop strings, which show that a reply has run on into another question. A bare prompt has none."""
        if self.template == SLOT and not self.instruction and not shot_count(self):
            return ()
        next_question = self.separator + self.template.partition(SLOT)[0].rstrip(" ")
        return (next_question,) if next_question.strip(" ") else ()


def shot_count(prompting: Prompting) -> int:
    if prompting.style == "zero-shot":
        return 0
    return prompting.shots or len(prompting.worked) or DEFAULT_SHOTS


def apply_template(prompting: Prompting, item: Item) -> Example:
    """`item` inside the template, with no instruction or shots yet."""
    if isinstance(item, Example) and prompting.template.endswith(SLOT) and not prompting.reasons:
        # The answer still follows the example's own text, so its spacing stays as written.
        return prefixed(prompting.template.removesuffix(SLOT), item)

    def prompt(question: str) -> str:
        text = prompting.template.replace(SLOT, question).rstrip(" ")
        return text + _spaced(text, THINK) if prompting.reasons else text

    clean = prompt(question_of(item))
    if isinstance(item, Problem):
        return Example(clean, _spaced(clean, item.answer), spans=item.spans)
    example = replace(item, clean=clean, corrupted=item.corrupted and prompt(item.corrupted))
    return with_answers(example, lambda answer: _spaced(clean, answer))


def preamble(prompting: Prompting, shots: Sequence[Item]) -> str:
    """Everything that goes before the question."""
    parts = [prompting.instruction] if prompting.instruction else []
    parts += [_shot_text(prompting, shot) for shot in shots]
    return "".join(part + prompting.separator for part in parts)


def prefixed(text: str, example: Example) -> Example:
    corrupted = example.corrupted and text + example.corrupted
    return replace(example, clean=text + example.clean, corrupted=corrupted)


def _shot_text(prompting: Prompting, shot: Item) -> str:
    example = apply_template(prompting, shot)
    if not prompting.reasons:
        return example.clean + example.answer
    if not isinstance(shot, Problem) or shot.reasoning is None:
        raise EdgewiseError(
            f"Chain of thought needs worked examples with reasoning, and {question_of(shot)!r} has none. "
            "Give a prompt file with --worked, or in Python, Prompting(worked=[Problem(..., reasoning=...)])."
        )
    gap = "" if shot.reasoning[0].isspace() else " "
    return f"{example.clean}{gap}{shot.reasoning.rstrip(' ')} {CONCLUDE} {shot.answer.strip()}."


def _spaced(prompt: str, text: str) -> str:
    """`text` as it follows `prompt`: after one space, unless it starts a line."""
    return text.lstrip(" ") if prompt.endswith("\n") else " " + text.lstrip(" ")
