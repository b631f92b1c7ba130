"""The arguments of `explain`, which takes a prompt where the other commands take a task."""

from collections.abc import Mapping
from typing import Any

from edgewise.options.commands import Saved
from edgewise.options.fields import group, option
from edgewise.options.groups import DEFAULT_MODEL, HardwareOptions, ScoringOptions


class ExplainOptions(Saved):
    name, positional = "explain", ("prompt", "model")

    prompt: str = option(..., "The text whose continuation is explained.")
    model: Any = option(None, f"A hub name, name@revision or a folder. By default {DEFAULT_MODEL}.")
    contrast: str | None = option(
        None, "A prompt of any length that leads elsewhere. By default this one, with its deciding tokens swapped."
    )
    answer: str | None = option(None, "What to explain, of one token or several. By default the top prediction.")
    neurons: bool = option(False, "Also find the MLP neurons, or the experts, of most effect.")
    tokenizer: Any = option(None)
    progress: bool = option(True, is_stored=False)
    scoring: ScoringOptions = group("bos", "chat")
    hardware: HardwareOptions = group()

    def refusals(self) -> Mapping[str, bool]:
        return {
            "The prompt is empty. Give the text whose continuation is to be explained.": not self.prompt.strip(" "),
            "The contrast is empty. Give it some text, or leave it out.": self.contrast is not None
            and not self.contrast.strip(" "),
            "The answer is empty. Leave it out to explain the model's top prediction.": self.answer == "",
            "The contrast is the prompt itself, so nothing differs between them. Change the words that decide the "
            "answer, or leave the contrast out.": self.contrast == self.prompt,
        }
