"""Refusing to run a model again on stored pairs that hold tokens which its tokenizer or chat template never gives."""

from collections.abc import Iterator

from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.tokenizer import Tokenizer
from edgewise.store.scores import RunScores
from edgewise.workers.scorer import Scorer

_PAIRS = 32  # of each subtask


def require_own_tokens(scorer: Scorer, run: RunScores) -> None:
    if isinstance(scorer.model, Classifier):
        return
    pairs = (pair for result in run.subtasks for pair in result.record.pairs[:_PAIRS])
    faults = (fault for pair in pairs for fault in _faults(pair, scorer.model.tokenizer, scorer.options.chat))
    if fault := next(faults, None):
        raise EdgewiseError(
            f"The run's stored prompts {fault}, so figures on them would be wrong. Score the task again, in a new "
            "folder."
        )


def _faults(pair: Pair, tokenizer: Tokenizer, chat: bool) -> Iterator[str]:
    prompt = pair.prompt_tokens[0]
    head = tokenizer.bare(tokenizer.template.head)[:1] if chat else ()
    has_extra_bos = chat and prompt[0] == tokenizer.inner.bos_token_id and prompt[:1] != head
    if has_extra_bos or prompt[: len(tokenizer.start)] != tokenizer.start:
        yield "start with another token than this model's prompts do"
    if chat:
        text = tokenizer.inner.decode(prompt, clean_up_tokenization_spaces=False)
        tail, unfinished = tokenizer.template.tail, tokenizer.template.generation_tail
        if unfinished != tail and unfinished in text and not (len(tail) > len(unfinished) and tail in text):
            yield "end where the chat template does not put the reply"
        if tail.strip() and (tail + tail in text or tail.rstrip() + tail in text):
            yield "have the chat template twice"
    answers = pair.right + pair.wrong
    if len(answers) > 2 and pair.right and tokenizer.spelling(prompt[-1])[-1].isdecimal():
        text = tokenizer.decode(prompt)
        if len(tokenizer.stem(text, [tokenizer.spelling(token) for token in answers])) < len(tokenizer.prompt(text)):
            yield "end inside a number that this tokenizer does not split there"
