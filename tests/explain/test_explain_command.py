"""What `explain` makes of its input, and what it prints and stores."""

import json
import shlex

import pytest
import torch

import edgewise as library
from edgewise import EdgewiseError
from tests import seams, tiny
from tests.cli.conftest import edgewise  # noqa: F401

pytestmark = pytest.mark.unchecked_shapes


@pytest.fixture(scope="module")
def source():
    return tiny.hugging_face("llama", layers=2)


@pytest.fixture(scope="module")
def explain(source):
    model = library.PatchableModel(source, tokenizer=tiny.tokenizer())
    return lambda prompt, **options: library.explain(prompt, model, progress=False, **options).summary


def test_the_command_prints_a_dozen_lines_and_its_folder_opens_again(edgewise, saved, monkeypatch, few_figures):  # noqa: F811
    command = ["explain", "ab cd", "--contrast", "ab wxyz", "--answer", "?", "--model", saved("gpt2", layers=2)]
    lines = [line for line in edgewise(*command, "--out", "run").out.splitlines() if line.strip()]
    result = library.load("run")
    nodes = result.summary["nodes"]
    assert len(lines) <= 13 and lines[2].split()[0] == nodes[0]["name"] and result.findings[0] in lines
    assert [abs(node["effect"]) for node in nodes] == sorted((abs(node["effect"]) for node in nodes), reverse=True)
    assert len({node["name"] for node in nodes}) == len(nodes) < len(result.summary["sites"])
    assert all(node["token"] == result.summary["prompt"]["tokens"][node["position"]] for node in nodes)
    assert result.findings[0] in edgewise("report", "run").out

    work = seams.count_work(monkeypatch)
    edgewise(*shlex.split(result.summary["commands"]["shell"][0])[1:], "--out", "run")
    assert not work and library.load("run").summary["nodes"] == nodes
    assert "holds a different run" in edgewise(*command[:-4], *command[-2:], "--out", "run", status=2).err


def test_with_no_answer_and_no_contrast_it_explains_the_top_token_against_a_swap(explain, source):
    found, tokenizer = explain("The cat sat on"), tiny.tokenizer()
    with torch.no_grad():
        p = source(torch.tensor([[0, *tokenizer.encode("The cat sat on")]])).logits[0, -1].softmax(-1)
    assert [each["probability"] for each in found["prompt"]["predictions"]] == pytest.approx(p.topk(5).values, 1e-4)
    both = list(zip(found["prompt"]["tokens"], found["contrast"]["tokens"], strict=True))
    assert found["swaps"] == [[old, new] for old, new in both if old != new] != []
    assert found["contrast"]["log_odds"] < found["prompt"]["log_odds"]
    assert f"swaps {found['swaps'][0][0]!r} for {found['swaps'][0][1]!r}" in found["findings"][1]
    assert explain("The cat sat on", contrast=found["contrast"]["text"])["nodes"] == found["nodes"]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("a", {}),
        ("a", {"bos": False}),
        ("a", {"bos": False, "contrast": "abc"}),
        ("abc", {"contrast": "a"}),
        ("猫が", {"answer": "好"}),
    ],
)
def test_the_shortest_prompts_and_those_that_start_their_contrast(explain, prompt, options):
    found = explain(prompt, **options)
    assert found["nodes"] and found["prompt"]["text"] == prompt != found["contrast"]["text"]
    assert "\N{REPLACEMENT CHARACTER}" not in json.dumps(
        [found["contrast"]["text"], found["answer"]], ensure_ascii=False
    )
    assert found["circuit"]["keeps"] is None or abs(found["circuit"]["keeps"] - 1) <= 0.2


def test_in_a_chat_only_the_users_words_are_swapped(explain):
    found = explain("hello", chat=True, answer=" x")
    assert found["prompt"]["text"] == "[user]hello[assistant]" and found["answer"] == "x"
    swapped = found["contrast"]["text"]
    assert swapped.startswith("[user]") and swapped.endswith("[assistant]") and "hello" not in swapped
    assert not found["notices"] and "`--chat`" in explain("hi", contrast="ho")["notices"][0]


def test_an_answer_that_merges_with_the_prompt_is_scored_as_the_tokenizer_writes_it(explain):
    found = explain("a=17", contrast="b=17", answer="50")
    assert (found["prompt"]["text"], found["contrast"]["text"], found["answer"]) == ("a=", "b=", "1750")


def test_a_contrast_that_does_not_lower_the_answer_is_said_to(explain):
    forward, back = (explain(a, contrast=b, answer="?") for a, b in [("ab c", "xb c"), ("xb c", "ab c")])
    lower = min(forward, back, key=lambda found: found["prompt"]["log_odds"])
    assert "likelier after the contrast" in lower["findings"][1]
    assert [node["effect"] for node in forward["nodes"][:3]] == pytest.approx(
        [-node["effect"] for node in back["nodes"][:3]], abs=1e-4
    )

    source = tiny.hugging_face("llama", layers=1)
    table, (a, x) = source.get_input_embeddings().weight.data, tiny.tokenizer().encode("ax")
    table[x] = table[a]
    same = library.explain("ab", source, tokenizer=tiny.tokenizer(), contrast="xb", answer="?", progress=False)
    assert same.summary["circuit"]["keeps"] is None and "almost the same odds" in same.findings[1]
    assert "almost the same odds" in same._repr_html_()


class Rigged:
    """A tiny model, with `lean[token]` added to the logit of each token."""

    def __init__(self, lean):
        self.source = tiny.hugging_face("phi", layers=1)
        for text, amount in lean.items():
            self.source.lm_head.bias.data[tiny.tokenizer().encode(text)[0]] += amount

    def explain(self, prompt, **options):
        return library.explain(prompt, self.source, tokenizer=tiny.tokenizer(), progress=False, **options).summary


def test_part_of_a_character_is_shown_as_its_bytes_and_not_as_a_letter():
    assert Rigged({"猫": 50}).explain("ab", contrast="xb")["prompt"]["predictions"][0]["token"] == "<0xE7>"


def test_a_predicted_space_is_explained_with_what_follows_it():
    model = Rigged({" ": 50, "7": 50})
    model.source.lm_head.weight.data[tiny.tokenizer().encode("7")] *= 0
    with torch.no_grad():  # a space after "=", and not after a space
        finals = model.source.model(torch.tensor([[0, *tiny.tokenizer().encode("a= ")]]))[0][0]
        before, after = finals[-2:]
        model.source.lm_head.weight[tiny.tokenizer().encode(" ")] = before / before.norm() - after / after.norm()
    found = model.explain("a=", contrast="b=")
    assert found["answer"] == " 7" and found["findings"][0].startswith("The model predicts ' 7'")
    assert found["prompt"]["reply"] == {
        "token": " 7",
        "probability": pytest.approx(found["prompt"]["probability"], 1e-4),
    }


def test_a_contrast_that_changes_another_token_than_the_answer_names_it():
    model, ids = Rigged({"x": 50, "y": 50}), tiny.tokenizer().encode
    with torch.no_grad():
        p = [
            model.source(torch.tensor([[0, *ids(text)]])).logits[0, -1].softmax(-1)[ids("xy")] for text in ("ab", "cd")
        ]
    raised, lowered = "xy" if p[0][0] < p[1][0] else "yx"
    found = model.explain("ab", contrast="cd", answer=raised)
    assert found["lowered"] == {"token": lowered, "probability": pytest.approx(float((p[0] - p[1]).max()), abs=1e-4)}
    assert f"takes most from {lowered!r}" in found["findings"][1]


def test_the_findings_name_the_strongest_nodes_on_each_side(explain):
    found = explain("ab c", contrast="xy z", answer="?")
    helping, hurting = (next(x for x in found["nodes"] if sign * x["effect"] > 0) for sign in (1, -1))
    assert found["findings"][-2].startswith(f"{helping['name']} at {helping['token']!r} (+")
    assert (
        f"{hurting['name']} at {hurting['token']!r} ({hurting['effect']:+.2f}) works against" in found["findings"][-2]
    )


def test_a_node_promotes_no_token_that_the_model_would_never_say():
    sites = Rigged(dict.fromkeys("0123456789", 30)).explain("ab", contrast="xb")["sites"]
    assert {token for site in sites for token in site["promotes"] + site["suppresses"]} == set("0123456789")


def test_a_long_prompt_costs_a_bounded_number_of_passes(explain, monkeypatch):
    tokens, prompt = [], "a" + "bcd " * 75 + "e"
    seams.watch_batches(monkeypatch, tokens.append)
    found = explain(prompt, contrast="x" + prompt[1:], answer="?")
    assert found["nodes"] and sum(tokens) < 50 * len(prompt)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "The prompt is empty"),
        (["a"], {}, "prompt must be a string"),
        ("ab", {"contrast": ""}, "The contrast is empty"),
        ("ab", {"answer": ""}, "The answer is empty"),
        ("ab", {"contrast": "ab"}, "The contrast is the prompt itself"),
        ("ab", {"contrast": "ab "}, "same tokens as the prompt"),
        ("a" * 2000, {}, "The prompt has 2,001 tokens"),
        ("ab", {"contrast": "a" * 2000}, "The contrast has 2,001 tokens"),
        ("ab", {"answer": "?" * 40}, "The answer has 40 tokens"),
        ("<s>", {}, "give a `--contrast`"),
        ("a\ud800", {}, "The prompt holds .* not a character"),
    ],
)
def test_bad_input_is_refused(explain, prompt, options, message):
    with pytest.raises(EdgewiseError, match=message):
        explain(prompt, **options)


def test_a_classifier_is_refused():
    with pytest.raises(EdgewiseError, match="needs a language model"):
        library.explain("ab", torch.nn.Sequential(torch.nn.Linear(3, 2)))


def test_a_space_at_the_prompts_end_is_not_dropped_in_silence(explain):
    found = explain("ab ", contrast="cd")
    assert found["prompt"]["tokens"][-1] == "b" and any("space at the prompt's end" in x for x in found["notices"])


def test_a_printed_result_has_no_control_codes(source):
    result = library.explain("a\x1b[2J", source, tokenizer=tiny.tokenizer(), contrast="b", progress=False)
    assert "\x1b" not in str(result) and "a\\x1b[2J" in str(result)
