"""The engine of a classifier. A pair's `answer` is its class, and an image or a tensor is one token."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch

from edgewise.circuits.graph import Graph
from edgewise.engine.batches import batches
from edgewise.engine.pairs import UNKNOWN_CLASS, Dropped, Pair
from edgewise.engine.protocol import FLOOR_PAIRS, Description, Engine, PairTexts, Response
from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.classifier import TOLERANCE, Classifier, load_classifier
from edgewise.models.classifiers.encoder import Encoder
from edgewise.models.classifiers.network import Network
from edgewise.models.classifiers.readers import BLANK, MASK, SHUFFLED, ImageReader, TextReader
from edgewise.models.loading.folders import classifier_kind
from edgewise.options.groups import ModelSpec
from edgewise.progress import ProgressCallback, ignore_progress
from edgewise.records import digest
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Grade, Prompting
from edgewise.text import listed

_FLOOR_WORDS = 10
_WORK_PER_VALUE = 150  # multiplications for each number that a pass keeps, as in ResNet-50 and ViT


class ClassifierEngine(Engine):
    model: Classifier

    @staticmethod
    def load(spec: ModelSpec, device: str | None) -> Classifier:
        spec.scoring.require_classifier_options()
        if spec.hardware.device_map:
            raise EdgewiseError("A classifier runs on one device. Give `device` in place of `device_map`.")
        kind, dtype = str(classifier_kind(spec.source)), spec.hardware.dtype
        return load_classifier(spec.source, kind, spec.tokenizer, spec.sample, device, dtype, spec.scoring.layer_nodes)

    def pair(self, index: int, candidates: Iterable[Example]) -> tuple[Example, Pair | Dropped]:
        """The first candidate of another class whose two inputs line up as they are, or else the nearest to that.

        Two labels can be one class, as "1" and "positive" are.
        """
        model, options, tried = self.model, self.options, []
        needs_class = options.accuracy_n != 0 or options.examples != "all"
        for example in candidates:
            pair = labelled_pair(model, index, example, options.metric_name, needs_class, options.needs_corrupted)
            is_alike = isinstance(pair, str) or (pair.answer == pair.wrong and UNKNOWN_CLASS not in pair.answer)
            if isinstance(pair, Pair) and _lines_up(model, pair) and not is_alike:
                return example, pair
            clean, corrupted = map(model.reader.tokens, (example.clean, example.corrupted or example.clean))
            gap = abs(len(corrupted) - len(clean))
            tried.append(((isinstance(pair, str), is_alike, gap), example, pair))
        _, example, pair = min(tried, key=lambda entry: entry[0])
        if isinstance(pair, str) or _lines_up(model, pair) or options.unequal == "align":
            return example, pair
        if options.unequal == "error":
            raise EdgewiseError(
                "The two texts do not line up. Make them equally long, or set `unequal` to align or skip."
            )
        return example, "unequal"

    def reading_digest(self, prompt: str) -> str:
        if isinstance(reader := self.model.reader, ImageReader):
            return digest(reader.tensor(prompt).numpy().round(3).tolist())
        return digest(reader.tokens(prompt))

    def respond(
        self,
        examples: Sequence[Example],
        prompting: Prompting,
        limit: int | None,
        batch_tokens: int,
        on_progress: ProgressCallback,
        may_cut: Sequence[bool] = (),
    ) -> list[Response]:
        classes = _classify(self.model, examples, batch_tokens, on_progress, prompting.forced)
        predictions = ((pair, number, self.model.class_name(number)) for pair, number in classes)
        return [Response(p.clean, (n,), name, Grade(name, 0, (n,) == p.answer)) for p, n, name in predictions]

    def prefers_answers(self, examples: Sequence[Example], batch_tokens: int) -> list[bool | None]:
        classes = _classify(self.model, examples, batch_tokens, ignore_progress, forced=True)
        return [(number,) == pair.answer if pair.wrong else None for pair, number in classes]

    def floor_pairs(self, lines: Sequence[str], blanked: Pair | None) -> tuple[str, list[Pair]]:
        name = "shuffled inputs" if isinstance(self.model.reader, ImageReader) else "ordinary text"
        return name, list(labelled_floor(self.model, lines, FLOOR_PAIRS, blanked is not None))

    def describe(self, precise: bool = False) -> Description:
        network, size = self.model.network, sum(weight.numel() for weight in self.model.source.parameters())
        if isinstance(network, Network):  # a weight is used at many places of an image
            size = max(size, int(_WORK_PER_VALUE * network.values_per_token))
        checks = [(claim, error, TOLERANCE) for claim, error in self.model.checks.items()]
        return Description(_kinds_by_layer(network.graph), {}, checks, size, [], is_classifier=True)

    def differences_from_mib(self) -> Iterator[str]:
        yield "MIB has only language models, and this is a classifier."

    def spelling(self, output: int) -> str:
        return self.model.class_name(output)

    def texts_of(self, pair: Pair) -> PairTexts:
        (number,), reader = pair.answer, self.model.reader
        if isinstance(reader, TextReader):
            prompt, corrupted = (reader.tokenizer.decode(list(tokens)) for tokens in (pair.clean, pair.corrupted))
        else:
            assert pair.inputs
            prompt, corrupted = pair.inputs
        return PairTexts(
            prompt, corrupted, "" if number == UNKNOWN_CLASS else self.model.class_name(number), str(number)
        )


def _lines_up(model: Classifier, pair: Pair) -> bool:
    return isinstance(model.reader, ImageReader) or model.reader.line_up(pair.clean, pair.corrupted)


def labelled_pair(
    model: Classifier, index: int, example: Example, metric: str, needs_class: bool, must_differ: bool = True
) -> Pair | Dropped:
    """With no corrupted input, the clean one is blanked: an image becomes zeros, and a text becomes padding."""
    reader, is_difference = model.reader, metric in ("logit-diff", "prob-diff")
    if is_difference and example.wrong_answer is None:
        raise EdgewiseError(f"The metric {metric} needs a `wrong_answer`. Give one, or use the metric kl.")
    answer = _class_of(model, example.answer, example.clean, (needs_class and example.has_answer) or metric != "kl")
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
    return "identical" if clean == corrupted and must_differ else pair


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
def _classify(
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


def _kinds_by_layer(graph: Graph) -> list[str]:
    """Such as "12 in a3, m3", with the layer's number left out of a transformer's names."""
    layers = [Counter[str]() for _ in range(graph.n_layers)]
    for name, layer in list(zip(graph.sources, graph.node_layers.tolist(), strict=False))[graph.n_inputs :]:
        part = name.rpartition(".")[0] or name
        layers[layer][part if graph.layers else part.replace(str(layer), "")] += 1
    return [", ".join(part if n == 1 else f"{n} in {part}" for part, n in parts.items()) for parts in layers]
