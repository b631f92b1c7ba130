"""From the user's prompt, answer and contrast to one pair of tokens."""

from dataclasses import replace
from typing import NamedTuple

from edgewise.engine.pairs import Pair, noisy_to_clean, with_reply
from edgewise.errors import EdgewiseError
from edgewise.methods.one_prompt.baseline import swapped_row
from edgewise.methods.one_prompt.runs import PromptRun
from edgewise.models.decoder.generation import Request, generate, log_probabilities
from edgewise.models.decoder.neurons import every_neuron
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.options.explain import ExplainOptions
from edgewise.tasks.examples import OWN_ANSWER, Example
from edgewise.tasks.files.cells import starts_a_word

MOST_TOKENS, MOST_ANSWER_TOKENS = 1024, 32
_MOST_OWN_TOKENS = 5  # a space, and a character of four bytes


class Asked(NamedTuple):
    pair: Pair
    """With no contrast, its two inputs are the same."""
    text: range
    """The positions of the tokens that the user wrote."""
    notices: list[str]


def read_prompts(model: LanguageModel, options: ExplainOptions) -> Asked:
    if options.neurons:
        every_neuron(model.transformer)
    tokenizer, is_chat = model.tokenizer, options.scoring.chat
    prompt, contrast = (tokenizer.chat(x) if x and is_chat else x for x in (options.prompt, options.contrast))
    assert prompt is not None
    for name, text in {"prompt": prompt, "contrast": contrast}.items():
        _require_room(model, name, len(tokenizer.prompt(text or prompt)))
    answer, notices = options.answer or OWN_ANSWER, []
    if options.answer and is_chat:
        answer = tokenizer.template.gap + (answer.lstrip(" ") or answer)
    elif options.answer and _lacks_its_space(model, prompt, answer):
        answer = f" {answer}"
        notices.append(f"The answer is read as {answer!r}, with the space that parts it from the prompt.")
    if not options.answer and prompt.endswith(" "):
        notices.append("The space at the prompt's end was left out, since a space mostly starts the next token.")
    if tokenizer.inner.chat_template and not is_chat and not _has_special_token(tokenizer, prompt):
        notices.append("The prompt was given as plain text. To put it in the model's chat template, add `--chat`.")
    pair = noisy_to_clean(0, Example(prompt, answer, corrupted=contrast), tokenizer, "kl", "align")
    if not isinstance(pair, Pair):
        raise EdgewiseError(
            "The contrast has the same tokens as the prompt, so nothing differs between them. Change the words that "
            "decide the answer, or leave the contrast out."
        )
    clean = pair.prompt_tokens[0]
    pair = with_reply(replace(pair, wrong=()), pair.answer if options.answer else _own_answer(model, clean))
    if len(pair.answer) > MOST_ANSWER_TOKENS:
        raise EdgewiseError(
            f"The answer has {len(pair.answer):,} tokens, and `explain` takes up to {MOST_ANSWER_TOKENS}. Move its "
            "start into the prompt."
        )
    model.transformer.require_room(pair.longest)
    empty = tokenizer.encode(tokenizer.chat("") if is_chat else "")
    first = common_length(clean, empty)
    return Asked(pair, range(first, len(clean) - common_length(clean[first:][::-1], empty[first:][::-1])), notices)


def with_default_contrast(model: LanguageModel, asked: Asked, batch_tokens: int) -> Pair:
    pair, swapped = asked.pair, asked.pair.clean
    if asked.text:
        run = PromptRun(model.transformer, pair.clean, pair.answer, asked.text.start, batch_tokens)
        swapped = swapped_row(model, run, asked.text)
    if swapped == pair.clean:
        raise EdgewiseError("No token of this prompt could be swapped for another, so give a `--contrast`.")
    return replace(pair, corrupted=swapped)


def _require_room(model: LanguageModel, name: str, length: int) -> None:
    if length > MOST_TOKENS:
        raise EdgewiseError(f"The {name} has {length:,} tokens, and `explain` takes up to {MOST_TOKENS:,}. Shorten it.")
    model.transformer.require_room(length)


def _has_special_token(tokenizer: Tokenizer, prompt: str) -> bool:
    """As one that was written in the chat template by hand has."""
    return not tokenizer.inner.added_tokens_decoder.keys().isdisjoint(tokenizer.encode(prompt)[len(tokenizer.start) :])


def _lacks_its_space(model: LanguageModel, prompt: str, answer: str) -> bool:
    """The model decides between "the" + "Tower", and "Eiff" + "el"."""
    if not starts_a_word(prompt, answer):
        return False
    rows = [model.tokenizer.encode(prompt + space + answer)[: model.transformer.context] for space in ("", " ")]
    joined, apart = (sum(log_probabilities(model.transformer, row)) if len(row) > 1 else 0 for row in rows)
    return apart > joined


def _own_answer(model: LanguageModel, prompt: Tokens) -> Tokens:
    """The likeliest token, with those after it if it is only part of a character, or a space as before a digit."""

    def is_whole(reply: Tokens) -> bool:
        text = model.tokenizer.decode(reply, prompt)
        return "\N{REPLACEMENT CHARACTER}" not in text and set(text) != {" "}

    (reply,) = generate(model.transformer, [Request(prompt, _MOST_OWN_TOKENS, is_whole)])
    return reply if is_whole(reply) else reply[:1]
