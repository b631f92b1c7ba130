"""A classifier's pairs and answers. A pair's `answer` is its class, and an image or a tensor is one token."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from edgewise.engine.batches import batches
from edgewise.engine.pairs import UNKNOWN_CLASS, Dropped, Pair
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.classifiers.encoder import Encoder
from edgewise.models.classifiers.readers import BLANK, MASK, SHUFFLED, ImageReader, TextReader
from edgewise.progress import ProgressCallback
from edgewise.tasks.examples import Example
from edgewise.text import listed

_FLOOR_WORDS = 10


def best_labelled_pair(
    model: Classifier, index: int, candidates: Iterable[Example], metric: str, unequal: str, needs_class: bool
) -> tuple[Example, Pair | Dropped]:
    """The first candidate of another class whose two inputs line up as they are, or else the nearest to that.

    Two labels can be one class, as "1" and "positive" are.
    """
    tried = []
    for example in candidates:
        pair = labelled_pair(model, index, example, metric, needs_class)
        is_alike = isinstance(pair, str) or (pair.answer == pair.wrong and UNKNOWN_CLASS not in pair.answer)
        if isinstance(pair, Pair) and _lines_up(model, pair) and not is_alike:
            return example, pair
        gap = abs(
            len(model.reader.tokens(example.corrupted or example.clean)) - len(model.reader.tokens(example.clean))
        )
        tried.append(((isinstance(pair, str), is_alike, gap), example, pair))
    _, example, pair = min(tried, key=lambda entry: entry[0])
    if isinstance(pair, str) or _lines_up(model, pair) or unequal == "align":
        return example, pair
    if unequal == "error":
        raise EdgewiseError("The two texts do not line up. Make them equally long, or set `unequal` to align or skip.")
    return example, "unequal"


def _lines_up(model: Classifier, pair: Pair) -> bool:
    return isinstance(model.reader, ImageReader) or model.reader.line_up(pair.clean, pair.corrupted)


def labelled_pair(model: Classifier, index: int, example: Example, metric: str, needs_class: bool) -> Pair | Dropped:
    """With no corrupted input, the clean one is blanked: an image becomes zeros, and a text becomes padding."""
    reader, is_difference = model.reader, metric in ("logit-diff", "prob-diff")
    if is_difference and example.wrong_answer is None:
        raise EdgewiseError(f"The metric {metric} needs a `wrong_answer`. Give one, or use the metric kl.")
    answer = _class_of(model, example.answer, example.clean, needs_class or metric != "kl")
    wrong = _class_of(model, example.wrong_answer or example.answer, example.clean, metric != "kl")
    if is_difference and answer == wrong:
        return "undecided"
    clean, names = reader.tokens(example.clean), None
    if isinstance(reader, ImageReader):
        names = example.clean, example.corrupted or BLANK + example.clean
        corrupted = reader.tokens(names[1])
    else:
        corrupted = reader.tokens(example.corrupted) if example.corrupted else reader.blanked(clean)
    right = (answer,) if metric == "prob-diff" else ()
    pair = Pair(index, clean, corrupted, (answer,), (wrong,), right, len(clean) != len(corrupted), inputs=names)
    return "identical" if clean == corrupted else pair


def _class_of(model: Classifier, label: str, text: str, is_needed: bool) -> int:
    number = model.class_of(label, text)
    if number is not None or not is_needed:
        return UNKNOWN_CLASS if number is None else number
    known = listed([repr(model.class_name(i)) for i in range(model.network.vocab)][:1000])
    fault = "is not one token of the model's" if model.fills_masks else f"is not one of the model's classes: {known}"
    raise EdgewiseError(
        f"The label {label.strip()!r} {fault}. Give a class's name or number. Under the metric kl, `--accuracy-n 0` "
        "takes any labels, and uses them only to choose the corrupted inputs."
    )


@torch.no_grad()
def classify(
    model: Classifier,
    examples: Sequence[Example],
    batch_tokens: int,
    on_progress: ProgressCallback,
    forced: bool = False,
) -> list[tuple[Pair, int]]:
    """For each example, its input as a pair with itself, and the likeliest class.

    If `forced`, that is the likelier of its own and its wrong one, where it has two. The wrong one wins a tie.
    """
    pairs, predicted = [], dict[int, int]()
    for index, example in enumerate(examples):
        tokens, answer = model.reader.tokens(example.clean), _class_of(model, example.answer, example.clean, False)
        names = (example.clean, example.clean) if isinstance(model.reader, ImageReader) else None
        rival = example.wrong_answer if forced else None
        wrong = answer if rival is None else _class_of(model, rival, example.clean, False)
        rivals = (wrong,) if wrong != answer and UNKNOWN_CLASS not in (answer, wrong) else ()
        pairs.append(Pair(index, tokens, tokens, (answer,), rivals, inputs=names))
    for batch in batches(model.network, pairs, batch_tokens, on_progress, cache=True) if pairs else ():
        logits = batch.model.logits(batch.model.final_stream(batch.clean, batch.packed))
        for pair, row, likeliest in zip(batch.pairs, logits, logits.argmax(-1).tolist(), strict=True):
            both = pair.wrong + pair.answer
            predicted[pair.index] = both[int(row[list(both)].argmax())] if pair.wrong else likeliest
    return [(pair, predicted[pair.index]) for pair in pairs]


def labelled_floor(model: Classifier, lines: Sequence[str], count: int, blanked: bool) -> Iterator[Pair]:
    """Pairs of the starts of ordinary `lines`, or if those name images, of the images with their pixels shuffled."""
    if isinstance(model.reader, ImageReader):
        inputs = [SHUFFLED + name for name in lines]
    else:
        starts = (line.split()[:_FLOOR_WORDS] for line in lines)
        inputs = [" ".join([*words[:-3], MASK, *words[-2:]] if model.fills_masks else words) for words in starts]
    # With few inputs there are fewer pairs, since no two may share one.
    distinct = list(dict.fromkeys(inputs))
    if not blanked and _pools_text(model):
        distinct = _in_twos_of_one_length(model, distinct)
    distinct = distinct[: 2 * count]
    for index, (clean, other) in enumerate(zip(distinct[::2], distinct[1::2], strict=False)):
        blank = BLANK + clean.removeprefix(SHUFFLED) if isinstance(model.reader, ImageReader) else None
        pair = labelled_pair(model, index, Example(clean, "?", corrupted=blank if blanked else other), "kl", False)
        if isinstance(pair, Pair):
            yield pair


def _pools_text(model: Classifier) -> bool:
    """Such a model takes only pairs of one length."""
    network = model.network
    return isinstance(model.reader, TextReader) and isinstance(network, Encoder) and not network.is_read_at_one_token


def _in_twos_of_one_length(model: Classifier, texts: Sequence[str]) -> list[str]:
    waiting, paired = dict[int, str](), []
    for text in texts:
        if (length := len(model.reader.tokens(text))) in waiting:
            paired += [waiting.pop(length), text]
        else:
            waiting[length] = text
    return paired
