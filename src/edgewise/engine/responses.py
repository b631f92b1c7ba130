"""What a language model answers, greedily, and whether that is right.

The answer is the reply's draft, so one pass shows how far the model would follow it, and what it would write next.
A reply that is wanted only for its grade is cut short once that is settled (tasks/settling.py).
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

from edgewise.engine.batches import chunks
from edgewise.engine.pairs import Pair, with_reply, with_some_answer
from edgewise.engine.protocol import Response
from edgewise.errors import EdgewiseError
from edgewise.models.decoder.generation import Request, generate
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.progress import ProgressCallback, ignore_progress
from edgewise.tasks.examples import Example, TokenId
from edgewise.tasks.prompting import Grade, Prompting, before_stop, grade, stops_of
from edgewise.tasks.settling import CUT_SHORT, can_settle, is_settled

_OWN_ANSWER_TOKENS = 3
LONG_RESPONSE = 128


def respond(
    model: LanguageModel,
    examples: Sequence[Example],
    prompting: Prompting,
    chat: bool,
    limit: int | None,
    batch_tokens: int,
    on_progress: ProgressCallback = ignore_progress,
    may_cut: Sequence[bool] = (),
) -> list[Response]:
    """Answer each clean prompt, until a stop string, an end token or `limit` tokens.

    With no limit, a reply gets two tokens more than the answer, so that "91.5" is not graded as "91". A chat
    model gets at least `LONG_RESPONSE`, since it may write a sentence before its answer. `may_cut` says of each
    example whether its reply may be cut short. By default none is.
    """
    tokenizer, stop_strings = model.tokenizer, stops_of(prompting, chat)
    read = tokenizer.reading_ahead(examples, partial(_texts_to_encode, prompting=prompting, chat=chat))
    requests = [
        _request(example, prompting, tokenizer, chat, limit, is_cut)
        for example, is_cut in zip(read, may_cut or [False] * len(examples), strict=True)
    ]
    replies, responses = _generate(model.transformer, requests, batch_tokens, on_progress), []
    for example, asked, reply in zip(examples, requests, replies, strict=True):
        if not example.has_answer:
            responses.append(_own_answer(example, asked.prompt, reply, tokenizer))
            continue
        cut_short = bool(asked.is_enough) and not asked.has_ended(reply, model.transformer.context)
        if prompting.forced:
            text = _options(example, prompting)[asked.allowed.index(reply[0])]
        else:
            text = tokenizer.decode(reply, asked.prompt) + CUT_SHORT * cut_short
            if asked.allowed:  # the reply has written the prompt's end again
                written = tokens_to_complete(example, prompting, tokenizer)
                text = text.removeprefix(tokenizer.decode(written, asked.prompt))
        if isinstance(example.answer, TokenId):
            graded = Grade(TokenId.of(reply[0]), 0, reply[0] == example.answer.number)
        else:
            graded = grade(text, example, prompting, chat)
        responses.append(Response(asked.prompt, reply, before_stop(text, stop_strings), graded, cut_short=cut_short))
    return responses


def _own_answer(example: Example, prompt: Tokens, reply: Tokens, tokenizer: Tokenizer) -> Response:
    tokens, text = up_to_first_text(reply, prompt, tokenizer)
    text = text.lstrip(" ") if example.clean.endswith(" ") else text
    return Response(prompt, tokens, text, Grade(text, 0, False))


def up_to_first_text(tokens: Tokens, prompt: Tokens, tokenizer: Tokenizer) -> tuple[Tokens, str]:
    """`tokens` up to the first that is more than a space, and their text. If none is, the first one and its name."""
    for end in range(1, len(tokens) + 1):
        if (text := tokenizer.decode(tokens[:end], prompt)).strip(" "):
            return tokens[:end], text
    return tokens[:1], tokenizer.inner.convert_ids_to_tokens(tokens[0])


def _texts_to_encode(example: Example, prompting: Prompting, chat: bool) -> list[str]:
    if prompting.forced:
        return []
    if not example.has_answer or isinstance(example.answer, TokenId):
        return [example.clean.rstrip(" ")]
    may_merge = not example.answer.startswith(" ")
    texts = [example.clean.rstrip(" "), example.answer, *([example.clean + example.answer] if may_merge else [])]
    return texts if prompting.reasons else [*texts, _as_expected(example, prompting, chat)]


def _as_expected(example: Example, prompting: Prompting, chat: bool) -> str:
    """The prompt, and the reply of a model that knows the answer and follows the shots."""
    return "".join([example.clean, example.answer, *stops_of(prompting, chat)[:1]])


def prefers_answers(model: LanguageModel, examples: Sequence[Example], batch_tokens: int) -> list[bool | None]:
    """The grades of forced replies. An example has none if no token tells its answer from a wrong one."""
    requests = {}
    for number, example in enumerate(examples):
        with suppress(EdgewiseError):
            requests[number] = _forced(with_some_answer(example), Prompting(), model.tokenizer, chat=False)
    requests = {number: asked for number, asked in requests.items() if asked.prompt}
    replies = _generate(model.transformer, list(requests.values()), batch_tokens, ignore_progress)
    prefers = {n: reply[0] == asked.allowed[1] for (n, asked), reply in zip(requests.items(), replies, strict=True)}
    return [prefers.get(number) for number in range(len(examples))]


def _request(
    example: Example, prompting: Prompting, tokenizer: Tokenizer, chat: bool, limit: int | None, may_cut: bool
) -> Request:
    if not example.has_answer:
        example, prompting, limit = with_some_answer(example), Prompting(), _OWN_ANSWER_TOKENS
    if prompting.forced:
        return _forced(example, prompting, tokenizer, chat)
    if isinstance(example.answer, TokenId):
        prompt, limit = tokenizer.encode(example.clean), limit or 1
    else:
        answers = (example.answer, *example.accepted, *prompting.choices)
        room = max(2 + max(len(tokenizer.bare(x)) for x in answers), LONG_RESPONSE * chat) if limit is None else limit
        prompt, limit = tokenizer.prompt(example.clean), room

    stop_strings, cut = stops_of(prompting, chat), tokens_to_complete(example, prompting, tokenizer)
    stem = prompt[: len(prompt) - len(cut)]

    def stops(reply: Tokens) -> bool:
        if reply[-1] in tokenizer.ends:
            return True
        return any(stop in tokenizer.decode(reply, stem).lstrip() for stop in stop_strings)

    def is_enough(reply: Tokens) -> bool:
        text, written = tokenizer.decode(reply, stem), tokenizer.decode(cut, stem)
        if written.startswith(text) or _may_read_otherwise(text, reply[-1], tokenizer):
            return False
        return is_settled(text.removeprefix(written), example, prompting, chat)

    request = Request(stem, limit + len(cut), stops)
    if isinstance(example.answer, TokenId) or prompting.reasons:
        return request
    if cut:
        own = tokenizer.encode(example.clean + example.answer)[len(stem) :][:1]
        request = replace(request, allowed=tuple(sorted({*own, *tokenizer.extensions(cut[0])})))
    expected = tokenizer.encode(_as_expected(example, prompting, chat))
    draft = expected[len(stem) :] if expected[: len(stem)] == stem else tokenizer.bare(example.answer)
    return replace(
        request,
        draft=draft[:-1] if stop_strings else draft,  # nothing follows the token that completes a stop string
        is_enough=is_enough if may_cut and can_settle(prompting, chat) else None,
    )


def _may_read_otherwise(text: str, last: int, tokenizer: Tokenizer) -> bool:
    """Whether later tokens could change the text so far. They may complete a character. And SentencePiece reads a run
    of bytes, such as `<0x0A>`, as a whole, so that one bad byte spoils those before it."""
    name = tokenizer.inner.convert_ids_to_tokens(last) or "<"
    return text.endswith("\N{REPLACEMENT CHARACTER}") or name.startswith("<")


def tokens_to_complete(example: Example, prompting: Prompting, tokenizer: Tokenizer) -> Tokens:
    """The prompt's last tokens, if the answers merge with them. The reply has to write them again."""
    if prompting.forced or prompting.reasons or isinstance(example.answer, TokenId) or not example.has_answer:
        return ()
    answers = (*(example.accepted or [example.answer]), *example.rejected)
    return tokenizer.prompt(example.clean)[len(tokenizer.stem(example.clean, answers)) :]


def _options(example: Example, prompting: Prompting) -> tuple[str, ...]:
    """The choices of a forced reply. The wrong answer comes first, so that it wins a tie."""
    if not prompting.choices and example.wrong_answer is None:
        raise EdgewiseError("A forced reply needs a `wrong_answer` to set against the answer, or `choices`.")
    return prompting.choices or (example.wrong_answer or "", example.answer)


def _forced(example: Example, prompting: Prompting, tokenizer: Tokenizer, chat: bool) -> Request:
    options = _options(example, prompting)
    if prompting.choices:
        prompt, tails = _choices_after(example, options, tokenizer, chat)
    else:  # at the first token where the two differ, as under `logit-diff`
        rows = [
            (*tokenizer.encode(example.clean), each.number)
            if isinstance(each, TokenId)
            else tokenizer.encode(example.clean + each)
            for each in options
        ]
        prompt = rows[0][: common_length(*rows)]
        tails = [row[len(prompt) :] for row in rows]
    allowed = tuple(tail[0] for tail in tails if tail)
    if len(set(allowed)) < len(options):
        raise EdgewiseError(f"A forced reply is one token, and no one token tells {' from '.join(map(repr, options))}.")
    return Request(prompt, 1, allowed=allowed)


def _choices_after(
    example: Example, choices: Sequence[str], tokenizer: Tokenizer, chat: bool
) -> tuple[Tokens, list[Tokens]]:
    """The prompt, and the tokens of each choice when it follows the same space as the answer does."""
    text, prompt = example.clean.rstrip(" "), tokenizer.prompt(example.clean)
    space = example.clean[len(text) :] + example.answer.removesuffix(example.answer.lstrip(" "))

    def tokens_of(choice: str) -> Tokens:
        spaced = space + choice.lstrip(" ") if space or chat else choice
        # Where a choice would merge with the prompt, as ")" does with "(", the prompt stands as it was given.
        start, rest = tokenizer.split(text, spaced)
        return rest if start == prompt else tokenizer.bare(spaced)

    tails = list(map(tokens_of, choices))
    # Some tokenizers give the space a token of its own, as before a digit. The choice is then made after it.
    while common_length(*tails) and tokenizer.decode(tails[0][:1], prompt).isspace():
        prompt, tails = prompt + tails[0][:1], [tail[1:] for tail in tails]
    return prompt, tails


def along_samples(model: Transformer, pairs: Sequence[Pair], samples: int, seed: str, batch_tokens: int) -> list[Pair]:
    """For `joint-kl`: `samples` copies of each pair, whose inputs both continue with a sample of the clean model."""
    copies = [pair for pair in pairs for _ in range(samples)]
    requests = [
        Request(pair.clean[: pair.prompt_length], len(pair.answer), rng=Random(f"{seed}/{pair.index}/{i % samples}"))
        for i, pair in enumerate(copies)
    ]
    return list(map(with_reply, copies, _generate(model, requests, batch_tokens, ignore_progress)))


def _generate(
    model: Transformer, requests: Sequence[Request], batch_tokens: int, on_progress: ProgressCallback
) -> list[Tokens]:
    if not requests:
        return []
    shared = common_length(*(request.prompt for request in requests))
    per_cached = model.cached_cost(max(len(request.prompt) for request in requests))
    costs = [model.scored_cost + (len(x.prompt) - shared + len(x.draft) + x.limit) * per_cached for x in requests]
    # The replies that run to their end go together, so that the other batches take few passes.
    order = sorted(range(len(requests)), key=lambda i: (not requests[i].is_enough, costs[i]))
    replies: dict[int, Tokens] = {}
    for chunk in chunks(order, costs.__getitem__, batch_tokens):
        replies.update(zip(chunk, generate(model, [requests[i] for i in chunk]), strict=True))
        on_progress(len(chunk) / len(requests))
    return [replies[i] for i in range(len(requests))]
