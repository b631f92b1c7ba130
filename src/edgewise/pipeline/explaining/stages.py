"""The explanation of one pair: its strongest sites, the edges between them, and its circuit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from edgewise.engine.pairs import Pair
from edgewise.methods.nodes import Prediction
from edgewise.methods.one_prompt.links import strongest_links
from edgewise.methods.one_prompt.runs import PromptRun, Site
from edgewise.methods.one_prompt.sites import Contrasted, Effect, Tested
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tensors import FinalStream
from edgewise.models.tokenizer import Tokenizer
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
_INPUTS, _PREDICTIONS = 6, 5
_WEAKEST_EDGE = 0.01  # as a share of the strongest site's effect


@torch.inference_mode(False)
@torch.no_grad()
def explain_pair(model: LanguageModel, asked: Asked, batch_tokens: int, on_progress: ProgressCallback) -> Explanation:
    is_default = asked.pair.clean == asked.pair.corrupted
    pair = with_default_contrast(model, asked, batch_tokens) if is_default else asked.pair
    on_progress(0.2)
    both = Contrasted.of(model.transformer, pair, batch_tokens)
    words, run, promising = _Words(both, model.tokenizer), both.prompt.run, both.ranked[:PATCHED_SITES]
    on_progress(0.2)

    tried = [promising[i] for i in run.affordable([site.token for site in promising])]
    effects, finals = both.total_effects(tried)
    strongest = sorted(range(len(tried)), key=lambda i: -abs(effects[i].mean))[:DRAWN_SITES]
    drawn = [tried[i] for i in strongest]
    sites = list(words.described(drawn, [effects[i] for i in strongest], finals[strongest]))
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
    members, graph = in_order[: sizes[-1].size], model.transformer.graph
    circuit = SiteCircuit(
        **dict(sizes[-1]),
        sites=[(graph.sources[site.source], run.start + site.token) for site in members],
        layers=[int(graph.node_layers[site.source]) for site in members],
    )
    on_progress(0.2)

    prompt, contrast = words.reading(run), words.reading(both.contrast.run)
    swapped = (i for i, (a, b) in enumerate(zip(pair.clean, pair.corrupted, strict=False)) if a != b)
    return Explanation(
        answer=words.answer,
        prompt=prompt,
        contrast=contrast,
        swaps=[(prompt.tokens[i], contrast.tokens[i]) for i in swapped] if is_default else None,
        nodes=[site for i, site in enumerate(sites) if all(site.name != other.name for other in sites[:i])],
        sites=sites,
        edges=edges,
        circuit=circuit,
        sizes=sizes,
        n_sites=len(pair.clean) * (len(graph.sources) - 1),
        n_untried=len(promising) - len(tried),
    )


def _changed_inputs(both: Contrasted) -> list[Site]:
    """The embeddings of the tokens that the contrast lacks, as far as they matter most."""
    pair, start = both.pair, both.prompt.run.start
    changed = [i - start for i, place in enumerate(pair.counterparts) if pair.clean[i] != pair.corrupted[place]]
    return [Site(0, token) for token in sorted(changed, key=lambda token: -abs(both.estimates[token, 0]))[:_INPUTS]]


def _figures(effect: Effect) -> dict[str, float | None]:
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

    @property
    def answer(self) -> str:
        if len(self.pair.answer) == 1:
            return self.tokenizer.spelling(self.pair.answer[0])
        decoded = self.tokenizer.decode(self.pair.answer, self.pair.prompt_tokens[0])
        return decoded or "".join(self.tokenizer.spellings(self.pair.answer))

    @cached_property
    def tokens(self) -> list[str]:
        return self._spellings(self.both.prompt.run)

    def reading(self, run: PromptRun) -> Reading:
        top = run.logits[0].softmax(-1).topk(min(_PREDICTIONS, run.model.vocab))
        likeliest = zip(map(self.tokenizer.spelling, top.indices.tolist()), top.values.tolist(), strict=True)
        return Reading(
            text=self.tokenizer.decode(run.row[: len(run.row) - len(run.answer) + 1]),
            tokens=self._spellings(run),
            predictions=[Predicted(token=token, probability=probability) for token, probability in likeliest],
            probability=float(torch.tensor(run.log_odds, dtype=torch.float64).sigmoid()),
            log_odds=run.log_odds,
        )

    def node_at(self, site: Site) -> NodeAt:
        run = self.both.prompt.run
        return NodeAt(name=run.model.graph.sources[site.source], position=run.start + site.token)

    def described(
        self, sites: Sequence[Site], effects: Sequence[Effect], finals: FinalStream
    ) -> Iterator[ExplainedSite]:
        """`finals` are those of the prompt's run without each site."""
        if not sites:
            return
        run, (direct, written) = self.both.prompt.run, self.both.direct_effects(sites)
        prediction = Prediction([self.pair], run.logits, self.both.contrast.run.logits)
        is_direct = [acts_directly(a.mean, b.mean) for a, b in zip(effects, direct, strict=True)]
        shown = written.where(torch.tensor(is_direct, device=finals.device)[:, None, None], finals)
        ids = torch.cat([prediction.tokens(logits).ids[:, 0] for logits in run.logits_of(shown)]).tolist()
        for site, effect, own, (promotes, suppresses) in zip(sites, effects, direct, ids, strict=True):
            yield ExplainedSite(
                **dict(self.node_at(site)),
                token=self.tokens[run.start + site.token],
                layer=int(run.model.graph.node_layers[site.source]),
                **_figures(effect),
                direct=own.mean,
                promotes=list(map(self.tokenizer.spelling, promotes)),
                suppresses=list(map(self.tokenizer.spelling, suppresses)),
            )

    def _spellings(self, run: PromptRun) -> list[str]:
        """The answer's last token is not read, but may complete a character."""
        return self.tokenizer.spellings(run.row + run.answer[-1:])[:-1]
