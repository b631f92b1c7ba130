"""The drawing of `explain`: its layout on random circuits, and its page in Chromium."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest

import edgewise
from edgewise.report.explanation.layout import BOX_HEIGHT, Layout
from tests import tiny
from tests.report.conftest import browser, show  # noqa: F401

pytestmark = pytest.mark.unchecked_shapes


@pytest.mark.parametrize("seed", range(12))
def test_an_edge_touches_only_its_two_nodes(seed):
    rng = Random(seed)
    tokens = rng.choices([" a", " elephant", "猫", "\n", "<|endoftext|>"], k=rng.choice([1, 5, 300]))
    positions, sites = [len(tokens) - 1] * 4 + rng.choices(range(len(tokens)), k=3), {}
    for layer in rng.choices(range(rng.choice([2, 30])), k=20):
        sites[rng.choice([f"m{layer}", *(f"a{layer}.h{head}" for head in range(9, 12))]), rng.choice(positions)] = layer
    order = {key: (layer, key[0][0]) for key, layer in sites.items()}
    order |= {("input", position): (-1, "") for position in positions} | {("logits", len(tokens) - 1): (99, "")}
    edges = [(a, b) for a in order for b in order if order[a] < order[b] and a[1] <= b[1]]
    edges = rng.sample(edges, min(40, len(edges)))
    layout = Layout(sites, edges, tokens, " answer")

    for number, ends in enumerate(edges):
        route = layout.route(*ends, number)
        x, y = np.concatenate([np.linspace(a, b, 50) for a, b in pairwise(route)]).T
        distances = {
            key: np.maximum(abs(x - box.x) - box.width / 2, abs(y - layout.y(box.row)) - BOX_HEIGHT / 2).min()
            for key, box in layout.boxes.items()
        }
        assert {key for key, distance in distances.items() if distance < 0.5} == set(ends)


def test_the_page_shows_the_answer_and_the_drawing_at_once_and_keeps_text_as_text(show, tmp_path):  # noqa: F811
    prompt, model = "<b>猫</b></script>&", tiny.hugging_face("gpt2", layers=3)
    options = {"contrast": "<i>犬犬</i></script>&", "answer": "<u>", "out": tmp_path / "run", "progress": False}
    result = edgewise.explain(prompt, model, tokenizer=tiny.tokenizer(), **options)
    shown = show(tmp_path / "run/report.html", width=1280)
    assert prompt in shown.page.inner_text("h1") and "'<u>'" in shown.page.inner_text(".lead")
    assert not shown.page.locator("b, u").count() and not shown.faults_of_layout()
    box = shown.page.locator("#circuit .chart svg").bounding_box()
    assert box["y"] + box["height"] <= 800
    first = result.summary["sites"][0]
    tooltip = shown.hover("circuit", "rect", {"node": first["name"], "position": first["position"]})
    assert float(tooltip["effect"].replace("−", "-")) == pytest.approx(first["effect"], abs=0.006)
    assert list(result.charts["circuit"].data["nodes"]["node"].sort_values()) == sorted(
        site["name"] for site in result.summary["sites"]
    )
    result.charts["circuit"].save(tmp_path / "circuit.svg")
    assert first["name"] in (tmp_path / "circuit.svg").read_text()
