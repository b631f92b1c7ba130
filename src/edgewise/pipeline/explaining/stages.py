"""The explanation of one pair: its strongest sites, the edges between them, and its circuit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from edgewise.engine.pairs import Pair
from edgewise.methods.nodes import Prediction
from edgewise.methods.one_prompt.links import strongest_links
from edgewise.methods.one_prompt.neurons import promising_neurons
from edgewise.methods.one_prompt.runs import PromptRun, Site
from edgewise.methods.one_prompt.sites import Change, Contrasted, Effect, Tested
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokenizer, Tokens, common_length
from edgewise.pipeline.explaining.prompts import Asked, with_default_contrast
from edgewise.progress import ProgressCallback
from edgewise.stats.descriptions import acts_directly
from edgewise.store.explanation import (
    CircuitTest,
    ExplainedEdge,
    ExplainedSite,
    Explanation,
    NodeAt,
    Predicted,
    Reading,
    SiteCircuit,
)

PATCHED_SITES, DRAWN_SITES, PATCHED_EDGES = 40, 20, 30
PATCHED_NEURONS, SHOWN_NEURONS = 30, 15
_INPUTS, _PREDICTIONS = 6, 5
_LEAST_PROBABILITY = 1e-3  # of a promoted token, since one prompt has no others to average rare tokens away
_WEAKEST_EDGE = 0.01  # as a share of the strongest site's effect


@torch.inference_mode(False)
@torch.no_grad()
def explain_pair(
    model: LanguageModel, asked: Asked, with_neurons: bool, batch_tokens: int, on_progress: ProgressCallback
) -> Explanation:
    is_default = asked.pair.clean == asked.pair.corrupted
    pair = with_default_contrast(model, asked, batch_tokens) if is_default else asked.pair
    on_progress(0.2)
    both, graph = Contrasted.of(model.transformer, pair, batch_tokens), model.transformer.graph
    words, run, promising = _Words(both, model.tokenizer), both.prompt.run, both.ranked[:PATCHED_SITES]
    on_progress(0.2)

    tried = [promising[i] for i in run.affordable([site.token for site in promising])]
    names = [words.node_at(site).name for site in tried]
    sites = words.strongest(names, [Change(site) for site in tried], DRAWN_SITES)
    drawn = [Site(graph.sources.index(site.name), site.position - run.start) for site in sites]
    neurons = words.strongest(*promising_neurons(both, PATCHED_NEURONS), SHOWN_NEURONS) if with_neurons else None
    on_progress(0.2)

    links = strongest_links(both, [*_changed_inputs(both), *drawn], drawn, PATCHED_EDGES)
    edges = [
        ExplainedEdge(source=words.node_at(link.source), target=words.node_at(link.target), **_figures(effect))
        for link, effect in sorted(links.items(), key=lambda item: -abs(item[1].mean))
        if abs(effect.mean) >= _WEAKEST_EDGE * abs(sites[0].effect)
    ]
    on_progress(0.2)

    in_order = list(dict.fromkeys([*drawn, *both.ranked]))
    sizes = [_circuit_test(both, tested) for tested in both.grown(in_order, len(drawn))]
    members = in_order[: sizes[-1].size]
    circuit = SiteCircuit(
        **dict(sizes[-1]),
        sites=[(graph.sources[site.source], run.start + site.token) for site in members],
        layers=[int(graph.node_layers[site.source]) for site in members],
    )
    on_progress(0.2)

    prompt, contrast = words.reading(run), words.reading(both.contrast.run)
    swapped = (i for i, (a, b) in enumerate(zip(pair.clean, pair.corrupted, strict=False)) if a != b)
    return Explanation(
        answer=words.text_of(pair.answer),
        prompt=prompt,
        contrast=contrast,
        swaps=[(prompt.tokens[i], contrast.tokens[i]) for i in swapped] if is_default else None,
        lowered=words.lowered,
        nodes=[site for i, site in enumerate(sites) if all(site.name != other.name for other in sites[:i])],
        sites=sites,
        edges=edges,
        circuit=circuit,
        sizes=sizes,
        n_sites=len(pair.clean) * (len(graph.sources) - 1),
        n_untried=len(promising) - len(tried),
        neurons=neurons,
    )


def _changed_inputs(both: Contrasted) -> list[Site]:
    """The embeddings of the tokens that the contrast lacks, as far as they matter most."""
    pair, start = both.pair, both.prompt.run.start
    changed = [i - start for i, place in enumerate(pair.counterparts) if pair.clean[i] != pair.corrupted[place]]
    return [Site(0, token) for token in sorted(changed, key=lambda token: -both.estimates[token, 0])[:_INPUTS]]


def _figures(effect: Effect) -> dict[str, Any]:
    return {"effect": effect.mean, "lost": effect.lost, "restored": effect.restored}


def _circuit_test(both: Contrasted, tested: Tested) -> CircuitTest:
    left = both.share_kept(tested.knocked_out)
    return CircuitTest(
        size=tested.size,
        keeps=both.share_kept(tested.alone),
        removes=None if left is None else 1 - left,
        log_odds_alone=tested.alone,
        log_odds_knocked_out=tested.knocked_out,
    )


@dataclass(frozen=True, eq=False)
class _Words:
    """Gives sites and tokens their names."""

    both: Contrasted
    tokenizer: Tokenizer

    @property
    def pair(self) -> Pair:
        return self.both.pair

    def text_of(self, reply: Tokens) -> str:
        decoded = self.tokenizer.decode(reply, self.pair.prompt_tokens[0])
        is_text = len(reply) > 1 and decoded and "\N{REPLACEMENT CHARACTER}" not in decoded
        return decoded if is_text else "".join(map(self.tokenizer.spelling, reply))

    @cached_property
    def tokens(self) -> list[str]:
        return self._spellings(self.both.prompt.run)

    @property
    def lowered(self) -> Predicted:
        ours, theirs = (side.run.logits[0].softmax(-1) for side in (self.both.prompt, self.both.contrast))
        taken, token = (ours - theirs).max(0)
        return Predicted(token=self.tokenizer.spelling(int(token)), probability=float(taken))

    def reading(self, run: PromptRun) -> Reading:
        top = run.logits[0].softmax(-1).topk(min(_PREDICTIONS, run.model.vocab))
        likeliest = zip(map(self.tokenizer.spelling, top.indices.tolist()), top.values.tolist(), strict=True)
        best, greedy = run.logits.softmax(-1).max(-1)
        length = common_length(ids := tuple(greedy.tolist()), run.answer) + 1
        return Reading(
            text=self.tokenizer.decode(run.row[: len(run.row) - len(run.answer) + 1]),
            tokens=self._spellings(run),
            predictions=[Predicted(token=token, probability=probability) for token, probability in likeliest],
            reply=Predicted(token=self.text_of(ids[:length]), probability=float(best[:length].prod())),
            probability=float(torch.tensor(run.log_odds, dtype=torch.float64).sigmoid()),
            log_odds=run.log_odds,
        )

    def node_at(self, site: Site) -> NodeAt:
        run = self.both.prompt.run
        return NodeAt(name=run.model.graph.sources[site.source], position=run.start + site.token)

    def strongest(self, names: Sequence[str], changes: Sequence[Change], most: int) -> list[ExplainedSite]:
        """Patches them all, and describes those of most effect."""
        both, run = self.both, self.both.prompt.run
        effects, finals = both.effects(changes)
        chosen = sorted(range(len(changes)), key=lambda i: -abs(effects[i].mean))[:most]
        direct, written = both.effects([changes[i] for i in chosen], direct=True)
        for place, i in enumerate(chosen):
            if not acts_directly(effects[i].mean, direct[place].mean):
                written[place] = finals[i]
        prediction = Prediction([self.pair], run.logits, both.contrast.run.logits, least=_LEAST_PROBABILITY)
        moved = [ids for logits in run.logits_of(written) for ids in prediction.tokens(logits).ids[:, 0].tolist()]
        return [
            ExplainedSite(
                name=names[i],
                position=run.start + changes[i].site.token,
                token=self.tokens[run.start + changes[i].site.token],
                layer=int(run.model.graph.node_layers[changes[i].site.source]),
                **_figures(effects[i]),
                direct=own.mean,
                promotes=list(map(self.tokenizer.spelling, promotes)),
                suppresses=list(map(self.tokenizer.spelling, suppresses)),
            )
            for i, own, (promotes, suppresses) in zip(chosen, direct, moved, strict=True)
        ]

    def _spellings(self, run: PromptRun) -> list[str]:
        """The answer's last token is not read, but may complete a character."""
        return self.tokenizer.spellings(run.row + run.answer[-1:])[:-1]
