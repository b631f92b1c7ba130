"""How a problem becomes a prompt: the instruction, the shots, then the question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Example, Problem, texts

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
    """One of `zero-shot`, `few-shot` and `chain-of-thought`."""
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
        object.__setattr__(self, "choices", texts("The choices", self.choices))
        if self.forced and self.reasons:
            raise EdgewiseError("A forced reply leaves no room for a chain of thought.")
        if self.shots is not None:
            self._check_shots(self.shots)
        preamble(self, self.worked[: shot_count(self)])  # refuses worked examples that lack their reasoning

    def _check_shots(self, shots: int) -> None:
        if not isinstance(shots, int) or shots < 0:
            raise EdgewiseError(f"shots must be a whole number, 0 or more, not {shots!r}.")
        if self.style == "zero-shot" and shots:
            raise EdgewiseError(f"A zero-shot prompt cannot have {shots} shots. Set the style to few-shot.")
        if self.style != "zero-shot" and not shots:
            raise EdgewiseError(f"A {self.style} prompt needs a shot or more. For none, choose zero-shot.")
        if self.worked and shots > len(self.worked):
            raise EdgewiseError(f"{shots} shots were asked for, of only {len(self.worked)} worked examples.")

    @property
    def reasons(self) -> bool:
        """Whether the model reasons before it answers."""
        return self.style == "chain-of-thought"

    @property
    def stop(self) -> tuple[str, ...]:
        """The strings that show that a reply has run on into a next question. A bare prompt has none."""
        if self.template == SLOT and not self.instruction and not shot_count(self):
            return ()
        next_question = self.separator + self.template.partition(SLOT)[0].rstrip(" ")
        return (next_question,) if next_question.strip(" ") else ()


def shot_count(prompting: Prompting) -> int:
    if prompting.style == "zero-shot":
        return 0
    return prompting.shots or len(prompting.worked) or DEFAULT_SHOTS


def pose(prompting: Prompting, item: Problem | Example) -> Example:
    """`item` inside the template, with no instruction or shots yet."""
    if isinstance(item, Problem):
        item = Example(item.question, item.answer)
    elif prompting.template.endswith(SLOT) and not prompting.reasons:
        # The answer still follows the example's own text, so its spacing stands as written.
        return prefixed(prompting.template.removesuffix(SLOT), item)

    def prompt(question: str) -> str:
        text = prompting.template.replace(SLOT, question).rstrip(" ")
        return text + _after(text, THINK) if prompting.reasons else text

    clean = prompt(item.clean)
    return Example(
        clean,
        _after(clean, item.answer),
        corrupted=item.corrupted and prompt(item.corrupted),
        wrong_answer=item.wrong_answer and _after(clean, item.wrong_answer),
        accepted=tuple(_after(clean, answer) for answer in item.accepted),
        rejected=tuple(_after(clean, answer) for answer in item.rejected),
    )


def preamble(prompting: Prompting, shots: Sequence[Problem | Example]) -> str:
    """Everything that goes before the question."""
    parts = [prompting.instruction] if prompting.instruction else []
    parts += [_solved(prompting, shot) for shot in shots]
    return "".join(part + prompting.separator for part in parts)


def prefixed(text: str, example: Example) -> Example:
    """`example` with `text` before both of its prompts."""
    corrupted = example.corrupted and text + example.corrupted
    return replace(example, clean=text + example.clean, corrupted=corrupted)


def _solved(prompting: Prompting, shot: Problem | Example) -> str:
    posed = pose(prompting, shot)
    if not prompting.reasons:
        return posed.clean + posed.answer
    if not isinstance(shot, Problem) or shot.reasoning is None:
        question = shot.question if isinstance(shot, Problem) else shot.clean
        raise EdgewiseError(
            f"Chain of thought needs worked examples with reasoning, and {question!r} has none. Give a "
            "prompt file with --worked, or in Python, Prompting(worked=[Problem(..., reasoning=...)])."
        )
    gap = "" if shot.reasoning[0].isspace() else " "
    return f"{posed.clean}{gap}{shot.reasoning.rstrip(' ')} {CONCLUDE} {shot.answer.strip()}."


def _after(prompt: str, text: str) -> str:
    """`text` as it follows `prompt`: after one space, unless it starts a line."""
    return text.lstrip(" ") if prompt.endswith("\n") else " " + text.lstrip(" ")
