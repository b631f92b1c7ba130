"""Loading a classifier, a masked language model, or a plain PyTorch network, with what reads its inputs.

Loading chooses the network's graph, and proves it on a few random inputs.

`kl` is over the classes, and a network with one output z has the two logits 0 and z. The floor is made of ordinary
sentences, or of the task's inputs with their entries shuffled. A plain module gets images as [channel, height, width]
from 0 to 1, unless `tokenizer=` gives a function that prepares them.

On CUDA, edgewise turns `torch.backends.cudnn.allow_tf32` off while it runs a network. PyTorch's newer `fp32_precision`
settings stand, if they were set first.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from edgewise.errors import EdgewiseError
from edgewise.models.classifiers.channels import ChannelNetwork
from edgewise.models.classifiers.encoder import Encoder, trace_encoder
from edgewise.models.classifiers.network import Inputs, Network, Patch
from edgewise.models.classifiers.readers import ImageReader, TextReader, pillow
from edgewise.models.copies import unwrapped, working_copy
from edgewise.models.decoder.tracing import trace_decoder
from edgewise.models.decoder.transformer import Transformer
from edgewise.models.devices import device_of, precise_convolutions, refusing
from edgewise.models.loading.digests import digest_of
from edgewise.models.loading.folders import PLAIN
from edgewise.models.loading.language_model import load_tokenizer
from edgewise.models.loading.pretrained import Pretrained
from edgewise.text import listed

_PROBE_TOKENS = 7
TOLERANCE = 1e-3
"""Of the difference between two inputs' results. Rounding in float32 gives about 1e-5, and a missed path about 1."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A loaded classifier. What it has in common with a `LanguageModel` goes by the same names."""

    name: str
    revision: str | None
    network: Network | Transformer
    reader: TextReader | ImageReader
    source: Any
    checks: dict[str, float]
    probe_logits: Tensor
    notices: tuple[str, ...] = ()

    @property
    def transformer(self) -> NoReturn:
        raise EdgewiseError(
            f"That needs a language model, and {self.name} is a classifier. It takes `circuit`, `stability`, "
            "`discover`, `track`, `evaluate` and `prune`, without positions or a chain of thought."
        )

    tokenizer = transformer

    @property
    def dtype(self) -> str:
        return str(self.network.dtype).removeprefix("torch.")

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.source, None, self.probe_logits, torch.bfloat16)

    @cached_property
    def checksum(self) -> str:
        return digest_of(self.source, None, self.probe_logits, self.network.dtype)

    @property
    def fills_masks(self) -> bool:
        return isinstance(self.reader, TextReader) and self.reader.scores == "mask"

    def class_name(self, number: int) -> str:
        if self.fills_masks and isinstance(self.reader, TextReader):
            return str(self.reader.tokenizer.decode([number]).strip())
        return self._class_names.get(number, str(number))

    def class_of(self, label: str, text: str) -> int | None:
        """A label is a class's name, one of its names as in "tabby, tabby cat", or its number."""
        if self.fills_masks and isinstance(self.reader, TextReader):
            return self.reader.token_at_mask(text, label.strip())
        numbers = self._classes_by_name.get(_simplified(label), [])
        if len(numbers) > 1:
            raise EdgewiseError(
                f"The label {label.strip()!r} names the classes {listed(list(map(str, numbers)))}. Give the number."
            )
        if not numbers and (whole := re.fullmatch(r"([0-9]{1,9})(\.0*)?", label.strip())):
            return int(whole[1]) if int(whole[1]) < self.network.vocab else None
        return next(iter(numbers), {"false": 0, "true": 1}.get(_simplified(label)) if self.network.vocab == 2 else None)

    @cached_property
    def _class_names(self) -> dict[int, str]:
        names = getattr(getattr(self.source, "config", None), "id2label", None) or {}
        return {int(number): str(name) for number, name in names.items()} if len(names) == self.network.vocab else {}

    @cached_property
    def _classes_by_name(self) -> dict[str, list[int]]:
        """A whole name wins over a part of another's."""
        wholes, parts = dict[str, list[int]](), dict[str, list[int]]()
        for number, name in self._class_names.items():
            wholes.setdefault(_simplified(name), []).append(number)
            for part in set(map(_simplified, name.split(","))):
                parts.setdefault(part, []).append(number)
        return parts | wholes


def _simplified(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())


class EveryPosition(nn.Module):
    """A decoder with a classification head, which gives its logits at every token, as a language model does."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.model, self.score, self.config = classifier.base_model, classifier.score, classifier.config
        self._supports_sdpa = classifier._supports_sdpa

    @staticmethod
    def fits(model: Any) -> bool:
        return isinstance(getattr(model, "score", None), nn.Module) and hasattr(model, "base_model")

    def forward(self, **inputs: Any) -> Tensor:
        return self.score(self.model(**inputs)[0])

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()


@torch.inference_mode(False)
@torch.no_grad()
@precise_convolutions()
def load_classifier(
    model: Any,
    kind: str,
    tokenizer: Any,
    sample: str | None,
    device: str | None,
    dtype: str | None,
    layer_nodes: int | None,
) -> Classifier:
    """`kind` is from `classifier_kind`, and `sample` names one of the task's images or tensors."""
    place = device_of(device) if device or isinstance(model, str | Path) else None
    if isinstance(model, str | Path):
        files, precision = Pretrained(str(model)).pinned(), precision_of(None, dtype)
        model = files.model(precision, place, getattr(transformers, f"AutoModelFor{kind}"))
    else:
        model = unwrapped(model)
        files, precision = Pretrained(getattr(model, "name_or_path", "")), precision_of(model, dtype)
    require_one_class(model)
    name, reader = files.name or type(model).__name__, _reader(model, kind, tokenizer or files, sample)
    if EveryPosition.fits(model) and isinstance(reader, TextReader):
        if layer_nodes or model.config.num_labels < 2:
            raise EdgewiseError(
                "A decoder with a classification head needs two or more classes, and takes no `layer_nodes`."
            )
        found = trace_decoder(EveryPosition(model), place, precision)
        return Classifier(name, files.commit, found.transformer, reader, model, found.checks, found.logits)
    probes = _probes(reader, sample, model)
    network, checks = build_network(model, probes, place, precision, layer_nodes)
    like = network.zeros()
    network.feed = lambda rows: placed(reader(rows), like)
    logits = network.own_logits(placed(probes, like))
    if probes.scored is None:
        require_class_logits(network)
    return Classifier(name, files.commit, network, reader, model, checks, logits, tuple(_notices(network)))


def precision_of(model: Any, dtype: str | None) -> torch.dtype:
    if dtype in ("bfloat16", "float16"):
        raise EdgewiseError(f"Only language models are scored in {dtype}. Use float32 or float64.")
    is_wide = model is not None and any(weight.dtype == torch.float64 for weight in model.parameters())
    return getattr(torch, dtype or ("float64" if is_wide else "float32"))


def require_one_class(model: Any) -> None:
    """Every metric and grade takes the outputs for the logits of classes of which exactly one is right."""
    config = getattr(model, "config", None)
    problem = getattr(config, "problem_type", None)
    if problem == "regression" or (problem == "multi_label_classification" and getattr(config, "num_labels", 2) > 1):
        raise EdgewiseError(
            f"The model's config has the problem_type {problem!r}, so its outputs are not the logits of one choice "
            "among classes, and a softmax over them means nothing. `edgewise.attribute` takes a function of any "
            "output, such as one label's logit."
        )


def require_class_logits(network: Network) -> None:
    """A KL divergence over the softmax of anything else would be a wrong number."""
    if sum(size > 1 for size in network.output_shape) > 1:
        raise EdgewiseError(
            f"The network gives the shape {list(network.output_shape)} for each example, where a logit for each class "
            "is needed. `edgewise.attribute` takes a function of any output."
        )
    if isinstance(network, ChannelNetwork) and (ending := network.ending) in ("softmax", "sigmoid"):
        raise EdgewiseError(f"The network ends in a {ending}, and its logits are needed. Give it without the {ending}.")


def _reader(model: Any, kind: str, files: Any, sample: str | None) -> TextReader | ImageReader:
    if kind in ("ImageClassification", PLAIN):
        convolutions = (each for each in model.modules() if isinstance(each, nn.Conv2d))
        is_grey = next((each.in_channels == 1 for each in convolutions), False)
        return ImageReader(_processor(files, kind, sample), is_grey)
    if sample:
        raise EdgewiseError(f"The task's inputs are images or tensors, and a {type(model).__name__} takes text.")
    tokenizer = load_tokenizer(files)
    if kind == "MaskedLM" and tokenizer.mask_token_id is None:
        raise EdgewiseError("This is a masked language model, but its tokenizer has no mask token.")
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    unused = 0 if padding is None else padding + 1  # RoBERTa's positions start after its pad token
    context = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20) - unused)
    scores = "mask" if kind == "MaskedLM" else "last" if EveryPosition.fits(model) else "first"
    return TextReader(tokenizer, context, len(model.get_input_embeddings().weight), scores)


def _processor(given: Any, kind: str, sample: str | None) -> Any:
    """Tensors are taken as they are, and so need none."""
    files = Pretrained(str(given)) if isinstance(given, str | Path) else given
    if not isinstance(files, Pretrained):
        if not callable(files):
            raise EdgewiseError("For images, `tokenizer` is an image processor, or a function of a Pillow image.")
        return files
    if (sample or "").startswith("tensor ") or (kind == PLAIN and not files.name):
        return None
    pillow()
    if not files.name or not files.find("preprocessor_config.json"):
        raise EdgewiseError("The model has no image processor saved beside it. Pass one as `tokenizer=`.")
    return files.fetch(transformers.AutoImageProcessor.from_pretrained, backend="pil")


def _probes(reader: TextReader | ImageReader, sample: str | None, model: Any) -> Inputs:
    """Four random inputs. Of texts, the first and the third are padded."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(reader, ImageReader):
        if not sample and reader.processor is None:
            raise EdgewiseError(
                f"The {type(model).__name__} looks up no tokens in an `nn.Embedding`, so it is taken to be a network "
                "of images or tensors, and the task has none."
            )
        like = reader.tensor(sample) if sample else reader.prepared(pillow().new("RGB", (256, 256)))
        return Inputs(torch.randn(4, *like.shape, generator=generator))
    ordinary = torch.tensor(sorted(set(range(reader.vocab)) - set(reader.tokenizer.all_special_ids)))
    rows = ordinary[torch.randint(len(ordinary), (4, min(_PROBE_TOKENS, reader.context)), generator=generator)].tolist()
    middle: Sequence[int] = [reader.tokenizer.mask_token_id] if reader.scores == "mask" else []
    return reader([((*row[:2], *middle, *row[3 : len(row) - 1 + i % 2]), None) for i, row in enumerate(rows)])


def _notices(network: Network) -> Iterator[str]:
    if isinstance(network, ChannelNetwork) and network.has_blocks:
        most = max(Counter(network.graph.layers).values())
        yield f"A node is a block of neighbouring channels, with up to {most:,} in a layer. `--layer-nodes` sets that."
    if isinstance(network, Encoder) and (
        whole := [p.name for p in network.parts if p.name[0] == "a" and not p.n_heads]
    ):
        yield f"The attention of {listed(whole)} is one node, since its q, k and v are not three plain linear layers."


@torch.no_grad()
def build_network(
    module: Any, probes: Inputs, device: torch.device | None, dtype: torch.dtype, layer_nodes: int | None
) -> tuple[Network, dict[str, float]]:
    """The network, and the error of each check. `probes` are four inputs. `module` itself is never changed."""
    if next(module.parameters(), None) is None:
        raise EdgewiseError(f"The {type(module).__name__} has no weights, and so no edges.")
    with refusing(f"The {type(module).__name__} cannot be run on inputs of the shape {list(probes.values.shape[1:])}"):
        copied = working_copy(module, "eager", device, dtype).to(dtype)
        probes = placed(probes, next(copied.parameters()))
        traced = trace_encoder(copied, probes[:2])
        if traced and layer_nodes:
            raise EdgewiseError("`layer_nodes` joins the channels of an MLP or a CNN. A transformer's nodes are heads.")
        if not traced and not probes.values.is_floating_point():
            raise EdgewiseError(
                f"In the {type(module).__name__}, no list of blocks was found in which attention adds a linear layer's "
                "output to a residual stream."
            )
        network = Encoder(copied, probes[:2], *traced) if traced else ChannelNetwork(copied, probes[:2], layer_nodes)
        checks = dict(_checks(network, probes[:2], probes[2:]))
    for claim, error in checks.items():
        if not error <= TOLERANCE:
            raise EdgewiseError(
                f"The {type(module).__name__} fails a check, by {error:.2g} where rounding explains {TOLERANCE:g}, so "
                f"its scores would be wrong. This is not so: {claim[0].lower()}{claim[1:]}."
            )
    return network, checks


def placed(inputs: Inputs, like: Tensor) -> Inputs:
    """On the device of `like`, and where they are not whole numbers, in its dtype."""

    def moved(x: Tensor) -> Tensor:
        return x.detach().to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

    keywords = {name: moved(x) for name, x in inputs.keywords.items()}
    return Inputs(moved(inputs.values), keywords, None if inputs.scored is None else moved(inputs.scored))


def _checks(network: Network, clean: Inputs, corrupted: Inputs) -> Iterator[tuple[str, float]]:
    own, other = (network.own_logits(each[[0, 1]]) for each in (clean, corrupted))
    yield (
        "An example gives the same output alone as beside another",
        _error(network.own_logits(clean[[0]]), own[:1], other[:1]),
    )
    ablated, from_embedding = network.run(network.embed(corrupted), clean)
    yield "The input reaches the output only through the node `input`", _error(from_embedding, other, own)

    with torch.enable_grad():
        run = network.record(network.embed(clean).detach().requires_grad_(), clean)
    intact = run.outputs()
    n_tokens = len(clean.values) if clean.values.is_floating_point() else clean.values.numel()
    network.values_per_token = sum(x.numel() for x in (*run.taps.values(), *intact.parts.values())) / n_tokens
    yield "With an input for each destination, the output is the network's own", _error(run.logits, own, other)

    patched = network.record(network.embed(clean), clean, Patch(network.zeros(network.graph.n_edges), ablated))
    yield "Patching every edge gives the corrupted output", _error(patched.logits, other, own)
    if isinstance(network, Encoder):  # in a graph of channels, the tracer has seen every path
        outputs = patched.outputs().parts
        errors = {name: _error(outputs[name], ablated.parts[name], intact.parts[name]) for name in list(outputs)[1:]}
        worst = max(errors, key=errors.__getitem__)
        yield f"It also gives each node's corrupted output (worst: {worst})", errors[worst]


def _error(value: Tensor, right: Tensor, other: Tensor) -> float:
    """Against the distance to `other`, unless that is so small that rounding would pass for an error."""
    scale = torch.maximum((right - other).norm(), 0.01 * right.norm()).clamp(min=1e-30)
    return float((value.detach() - right).norm() / scale)
