"""Every figure of `explain`, against plain hooks."""

from functools import cache

import huggingface_hub
import pytest
import torch

import edgewise
from benchmarks.census.tiny_models import tiny_model
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.explain.hooks import Hooked, log_odds
from tests.neurons import hooks as neuron_hooks

pytestmark = pytest.mark.unchecked_shapes

# Each case has the contrast's position for each token of the prompt, and of the answer but its last.
CASES = {
    "as long": ("ab cd e", "ab xy e", "?", [0, 1, 2, 3, 4, 5, 6, 7]),
    "longer, with an answer of three tokens": ("abc;def", "abwxyz;def", "?!q", [0, 1, 2, 6, 7, 8, 9, 10, 11, 12]),
    "shorter": ("abwxy;def", "abc;def", "?", [0, 1, 2, 3, 3, 3, 4, 5, 6, 7]),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@cache
def source_of(family):
    return tiny.hugging_face(family, layers=2) if family in tiny.CONFIGS else tiny_model(family)


@cache
def loaded(family):
    return edgewise.PatchableModel(source_of(family), tokenizer=tiny.tokenizer())


def ids(text):
    return tiny.model("gpt2").tokenizer.bare(text)


def close(value):
    return pytest.approx(value, abs=3e-4)


def explained(model, case, **options):
    """The summary, the answer's tokens, both rows, and the counterparts. Of tokens that share one, the last owns it."""
    prompt, contrast, answer, places = CASES[case]
    summary = edgewise.explain(prompt, model, contrast=contrast, answer=answer, progress=False, **options).summary
    clean, other = ((0, *ids(text + answer)[:-1]) for text in (prompt, contrast))
    return summary, ids(answer), clean, other, places


def owns(places, *positions):
    return all(places[position] not in places[position + 1 :] for position in positions)


def assert_effects(found, lost, restored):
    assert found["lost"] == close(lost)
    assert found["restored"] == (None if restored is None else close(restored))
    assert found["effect"] == close(lost if restored is None else (lost + restored) / 2)


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("gpt2", "as long"),
        ("llama", "longer, with an answer of three tokens"),
        ("pythia", "shorter"),
        ("deepseek_v3", "shorter"),
        ("mamba", "longer, with an answer of three tokens"),
    ],
)
def test_sites_edges_and_circuits_equal_plain_hooks(family, case):
    summary, answer, clean, other, places = explained(loaded(family), case, batch_tokens=24)
    twin = Hooked(source_of(family), answer)
    ours, theirs = twin.run(clean)[0], twin.run(other)[0]
    assert (summary["prompt"]["log_odds"], summary["contrast"]["log_odds"]) == (close(ours), close(theirs))
    assert abs(summary["sites"][0]["effect"]) > 0.01 and summary["edges"]

    for site in summary["sites"][::2]:
        name, at = site["name"], site["position"]
        back = twin.site(other, clean, name, places[at], at) if owns(places, at) else None
        assert_effects(site, -twin.site(clean, other, name, at, places[at]), back)
    for site in summary["sites"][:3]:
        name, at = site["name"], site["position"]
        direct = [-twin.direct(clean, other, name, at, places[at])]
        direct += [twin.direct(other, clean, name, places[at], at)] * owns(places, at)
        assert site["direct"] == close(sum(direct) / len(direct))

    for edge in summary["edges"][::4]:
        (source, at), (target, to) = ((edge[end]["name"], edge[end]["position"]) for end in ("source", "target"))
        back = twin.edge(other, clean, source, places[at], at, target, places[to]) if owns(places, at, to) else None
        assert_effects(edge, -twin.edge(clean, other, source, at, places[at], target, to), back)

    nodes = load_model(source_of(family), tiny.tokenizer()).transformer.graph.sources[1:]
    donated = twin.run(other, watched=nodes)[1]
    every = {(name, at): donated[name][place] for name in nodes for at, place in enumerate(places)}
    assert len(every) == summary["n_sites"]
    for tested in summary["sizes"]:
        inside = {tuple(site) for site in summary["circuit"]["sites"][: tested["size"]]}
        alone = twin.run(clean, {site: x for site, x in every.items() if site not in inside})[0]
        without = twin.run(clean, {site: every[site] for site in inside})[0]
        assert (tested["log_odds_alone"], tested["log_odds_knocked_out"]) == (close(alone), close(without))
        if abs(ours - theirs) > 0.1:
            shares = (alone - theirs) / (ours - theirs), (ours - without) / (ours - theirs)
            assert (tested["keeps"], tested["removes"]) == pytest.approx(shares, abs=3e-3)


def test_under_a_norm_after_attention_an_mlp_is_right():
    summary, answer, clean, other, _ = explained(loaded("olmo2"), "as long")
    twin, mlps = Hooked(source_of("olmo2"), answer), [site for site in summary["sites"] if site["name"][0] == "m"]
    assert mlps
    for site in mlps:
        name, at = site["name"], site["position"]
        assert_effects(site, -twin.site(clean, other, name, at, at), twin.site(other, clean, name, at, at))


@pytest.mark.parametrize("family", ["gemma4_text", "jamba"])
def test_the_edges_into_a_first_node_add_up_to_it(family):
    """The first mixer reads only the embeddings, and one token differs, so its one edge in has its whole effect."""
    summary = edgewise.explain("abcd", loaded(family), contrast="abxd", progress=False).summary
    first = {(x["name"], x["position"]): x for x in summary["sites"] if x["layer"] == 0 and x["name"][0] in "as"}
    edges = [edge for edge in summary["edges"] if tuple(edge["target"].values()) in first]
    assert edges
    for edge in edges:
        site = first[tuple(edge["target"].values())]
        assert_effects(edge, site["lost"], site["restored"])


@pytest.mark.parametrize("kind", ["dense", "with a norm after it", "experts, and a shared one"])
def test_neurons_equal_plain_hooks(kind):
    source = neuron_hooks.BUILDERS[kind]()
    model = edgewise.PatchableModel(source, tokenizer=tiny.tokenizer())
    summary, answer, clean, other, places = explained(model, "longer, with an answer of three tokens", neurons=True)
    names = list(neuron_hooks.units_of(source))

    @torch.no_grad()
    def change(ours, theirs, name, here, there):
        donor = {key: x[[there] * len(ours)] for key, x in neuron_hooks.hooked(source, theirs)[1].items()}
        mask = torch.zeros(len(ours), len(names), dtype=torch.bool)
        before = log_odds(neuron_hooks.hooked(source, ours, donor, mask)[0], answer)
        mask[here, names.index(name)] = True
        return log_odds(neuron_hooks.hooked(source, ours, donor, mask)[0], answer) - before

    assert abs(summary["neurons"][0]["effect"]) > 0.01
    for neuron in summary["neurons"][:4]:
        name, at = neuron["name"], neuron["position"]
        assert_effects(neuron, -change(clean, other, name, at, places[at]), change(other, clean, name, places[at], at))
