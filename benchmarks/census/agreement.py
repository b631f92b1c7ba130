"""Whether edgewise's scores on a model equal those of plain hooks, under every method."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.census import hooks
from edgewise.methods.experiment import Experiment
from edgewise.methods.fisher import Probes, RandomSigns, probe_seed
from edgewise.methods.scoring import method_sums
from edgewise.models.decoder.heads import SplitAttention
from edgewise.models.decoder.sublayers import Sublayer
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.programs import Program, Value
from edgewise.options.groups import ScoringOptions
from tests import tiny

TOLERANCE = 2e-3
"""Of the largest score that is compared. Both sides are in float32."""

PAIRS = tiny.in_blocks(tiny.pairs((1,)), 5)  # a block for each
_COMPARED = 2  # the shortest pair, which is padded in its batch and has a cached prefix


def disagreements(model: LanguageModel) -> dict[str, float]:
    """For each method, the largest error on an edge into each kind of destination of each sublayer."""
    graph, pair, traced = model.transformer.graph, PAIRS[_COMPARED], model.traced
    described = [_describe(sublayer) for sublayer in model.transformer.sublayers]
    oracle = hooks.Oracle(
        model.source, described, _readers(traced.transformer.unembedding.program), pair.clean, pair.corrupted
    )
    assert sorted(oracle.edges()) == sorted(graph.edge_names())
    oracle.check_roles()
    edges, metric = list(dict.fromkeys(_sample_edges(model))), hooks.logit_diff(pair.answer[0], pair.wrong[0])

    with torch.no_grad():
        clean, corrupted = (model.source(torch.tensor([row])).logits[0, -1:] for row in (pair.clean, pair.corrupted))
    probe = Probes(clean, corrupted, [1]).from_signs(
        RandomSigns([probe_seed(pair, 0)], [1], 0, clean.shape[-1]).on("cpu")
    )
    slopes = {edge: oracle.slopes(edge, [metric, lambda logits, _: (logits[-1:] * probe).sum()]) for edge in edges}
    by_hooks = {
        "exact": lambda edge: oracle.exact(edge, metric),
        "eap": lambda edge: slopes[edge][0],
        "eap-ig": lambda edge: oracle.eap_ig(edge, metric, 2, traced.first_block),
        "fisher": lambda edge: slopes[edge][1] ** 2 / 2,
    }
    options = {"exact": {"edges": edges}, "eap": {}, "eap-ig": {"steps": 2}, "fisher": {"probes": 1}}
    errors = {}
    for method, score in by_hooks.items():
        experiment = Experiment(model.transformer, PAIRS, "kl" if method == "fisher" else "logit-diff", 512)
        ours = method_sums(experiment, ScoringOptions(method=method, **options[method]))[0][_COMPARED]
        ours, theirs = ours if method == "exact" else ours[graph.edge_numbers(edges)], np.array(list(map(score, edges)))
        errors[method] = float(np.abs(ours.numpy() - theirs).max() / np.abs(theirs).max())
    return errors


@torch.no_grad()
def logits_error(model: LanguageModel, published: torch.nn.Module) -> float:
    """Of the model that the hooks run, against the one that it was loaded from."""
    tokens = torch.tensor([PAIRS[_COMPARED].clean])
    ours, theirs = (each(input_ids=tokens, use_cache=False).logits for each in (model.source, published))
    return float((ours - theirs).abs().max() / theirs.abs().max())


def _sample_edges(model: LanguageModel) -> Iterator[str]:
    """Each from a random source. Under grouped-query attention, the last head is not the first of its group."""
    graph, rng = model.transformer.graph, np.random.default_rng(0)
    chosen = ["logits", "logits"]
    for sublayer in model.transformer.sublayers:
        chosen += [name for name in sublayer.destinations if name.partition("<")[0] == sublayer.nodes[-1]]
        if sublayer.columns:
            yield f"input->{sublayer.name}"
    for destination in dict.fromkeys(chosen):
        yield f"{graph.sources[rng.choice(graph.reads[graph.destinations.index(destination)])]}->{destination}"


def _describe(sublayer: Sublayer) -> hooks.Sublayer:
    """Where edgewise says that the sublayer is. The oracle refuses a description that is not true of the model."""
    where = sublayer.name, _readers(sublayer.program), sublayer.program.paths, sublayer.n_read
    if not isinstance(sublayer, SplitAttention):
        own = next(((each.path, each.index) for each in sublayer.program.layer_inputs), None)
        return hooks.Sublayer(*where, beside=_last_modules(sublayer.program.output)[:-1], own_input=own)
    n, size = sublayer.n_heads, sublayer.d_head
    columns = [(each.path, slice(i, i + size)) for each in sublayer.projections for i in range(0, each.d_out, size)]
    kinds = ("q", "k", "v", "gate")[: len(sublayer.blocks) // n]
    qkv = {kind: [columns[block] for block in sublayer.blocks[i * n : (i + 1) * n]] for i, kind in enumerate(kinds)}
    return hooks.Sublayer(*where, n, sublayer.out.path, qkv, keys_from=sublayer.keys_from and sublayer.keys_from.name)


def _last_modules(value: Value) -> list[str]:
    """The modules whose outputs make up `value`, in order."""
    if not value.call.function:
        return [value.call.path]
    return [path for each in sorted(value.inputs(), key=lambda x: x.call.number) for path in _last_modules(each)]


def _readers(program: Program) -> list[str]:
    return [call.path for call in program.calls if not call.function and any(map(_is_stream, Value(call).inputs()))]


def _is_stream(value: Value) -> bool:
    """Whether no module has acted on it yet."""
    return not value.call or (value.call.function is not None and all(map(_is_stream, value.inputs())))
