"""Conversations and templates through whole commands, against the same prompts written out."""

from itertools import permutations
from string import ascii_lowercase

import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from edgewise.options.commands import StabilityOptions
from edgewise.pipeline.held_out import count_together, halve
from edgewise.pipeline.plan import plan_study
from tests import seams, tiny
from tests.models.test_chat import CHANNELS, NO_BOS, PLAIN
from tests.tasks.files.test_conversations import TALKS, turns
from tests.tracked import save

QUICK = {"accuracy_n": 0, "progress": False, "probes": 1}
FACTS = [{"subject": 2 * x, "object": x.upper()} for x in ascii_lowercase]
WORDINGS = {"template": ["A {subject} is", "{subject}:"], "column": {"answer": "object"}}
CHATS = [{"messages": turns(f"{2 * x}?", x, system="Hi." if x in "aeiou" else None)} for x in ascii_lowercase[:12]]
SYSTEM_LAST = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/I]"
    "{% else %}{{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
"""As Mistral's, which writes a system turn only while the user's turn is the last."""


@pytest.fixture(scope="module", autouse=True)
def no_pages():
    with pytest.MonkeyPatch.context() as patch:
        seams.no_page(patch)
        yield


@pytest.fixture(scope="module")
def model(saved):
    return saved("llama", layers=1)


def pairs_of(run):
    return [(pair.clean, pair.corrupted, pair.answer) for each in run._scores.subtasks for pair in each.record.pairs]


@pytest.mark.parametrize(("chat", "channel"), [(PLAIN, ""), (NO_BOS, ""), (CHANNELS, "(final)"), (SYSTEM_LAST, "")])
def test_a_conversation_has_the_scores_of_its_prompt_written_out(model, chat, channel):
    tokenizer = tiny.tokenizer(chat_template=chat)
    written = [
        {"clean": tokenizer.apply_chat_template(talk[:-1], tokenize=False, add_generation_prompt=True) + channel}
        | {"answer": talk[-1]["content"]}
        for talk in TALKS
    ]
    task = edgewise.Task("t", [edgewise.Subtask("all", [edgewise.Example(**row) for row in written])])
    options = {"tokenizer": tokenizer, "method": "eap-ig", "steps": 1, "accuracy_n": 0, "progress": False}
    ours, theirs = edgewise.circuit(TALKS, model, **options), edgewise.circuit(task, model, bos=False, **options)
    assert pairs_of(ours) == pairs_of(theirs)
    assert ours.circuit().scores.equals(theirs.circuit().scores) and ours.circuit().scores.abs().max() > 0


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (None, "no chat template.*Give a chat model"),
        (PLAIN.replace("in messages", "in messages if m.role != 'system'"), "does not write the system turn"),
        ("{{ raise_exception('No system.') if messages[0].role == 'system' }}" + PLAIN, r"system, user \(No system"),
    ],
)
def test_a_model_that_cannot_take_the_turns_is_refused(model, chat, cause):
    with pytest.raises(EdgewiseError, match=cause):
        edgewise.circuit(TALKS, model, tokenizer=tiny.tokenizer(chat_template=chat), **QUICK)


def test_a_long_answer_is_scored_whole_and_the_reply_has_room_for_it(model):
    rows = [turns("a", "x" * 140), turns("b", "y")]
    run = edgewise.circuit(rows, model, accuracy_n=1, method="eap-ig", steps=1, progress=False)
    assert len(pairs_of(run)[0][2]) == 140 and run._scores.subtasks[0].record.responses[0].tokens == 142


def test_two_wordings_get_a_verdict_on_facts_that_chose_no_edges(model, tmp_path):
    run = edgewise.stability(FACTS, model, out=tmp_path, **WORDINGS, **QUICK)
    assert run.summary["verdicts"][0][1] in ("alike", "different", "too noisy")
    scoring = plan_study(StabilityOptions.of(task=FACTS, model=model, **WORDINGS)).scoring
    a, b = (halve(each, scoring) for each in run._scores.subtasks)
    assert {pair.index for pair in a.choosing + b.choosing}.isdisjoint(pair.index for pair in a.held_out + b.held_out)
    assert all(a.are_unseen(a.held_out, b))
    assert not b.chosen_on.isdisjoint(a.choosing[0].prompts)
    apart = torch.arange(len(a.held_out)).numpy()
    ours, theirs = count_together([a.held_out, b.held_out], [apart, apart])
    assert ours.tolist() == theirs.tolist() == apart.tolist()


def test_a_stored_run_remembers_its_templates_and_has_fresh_facts(model, tmp_path):
    (file := tmp_path / "facts.csv").write_text("subject,object\n" + "\n".join(",".join(x.values()) for x in FACTS))
    options = WORDINGS | QUICK | {"n": 4, "out": tmp_path / "run"}
    run = edgewise.circuit(file, model, positions=True, **options)
    assert "subject" in run.summary["positions"]["names"] and "'{subject}:'" in run.summary["commands"]["shell"][0]
    assert edgewise.evaluate(tmp_path / "run", 5, fresh=True, random=0, progress=False)["n"] == 8
    with pytest.raises(EdgewiseError, match="a different run"):
        edgewise.circuit(file, model, **options | {"template": ["A {subject} is", "{subject}="]})


@pytest.mark.parametrize(("rows", "options"), [(CHATS, {}), (FACTS[:12], WORDINGS)])
def test_fresh_rows_were_never_borrowed_in_any_wording(model, rows, options):
    from edgewise.pipeline.redraw import draw_fresh
    from edgewise.workers.scorer import load_scorer

    run = edgewise.circuit(rows, model, n=3, **options, **QUICK)
    plan = plan_study(StabilityOptions.of(task=rows, model=model, n=3, **options))
    scorer = load_scorer(plan.model)
    seen = " ".join(scorer.model.tokenizer.decode(tokens) for pair in pairs_of(run) for tokens in pair[:2])
    fresh = [
        e for each in draw_fresh(scorer, plan.task, plan.sizes, 12).subtasks.values() for e in each.examples.values()
    ]
    assert fresh and not any(2 * example.answer.strip().lower() in seen for example in fresh)


@pytest.mark.parametrize(("rows", "options"), [(CHATS, {}), (FACTS[:8], WORDINGS)])
def test_discover_writes_rows_that_read_as_they_were_scored_and_patch_takes_them(model, tmp_path, rows, options):
    found = edgewise.discover(
        rows, model, out=tmp_path, groups=1, max_new_tokens=1, probes=1, progress=False, **options
    )
    again, first = (
        plan_study(StabilityOptions.of(task=task, model=model, **more))
        for task, more in [(tmp_path / found.summary["rows_file"], {}), (rows, options)]
    )

    def examples(plan):
        return {(row.clean, row.answer, row.fact) for subtask in plan.task.subtasks for row in subtask.source}

    assert examples(again) == examples(first) and again.scoring.chat == first.scoring.chat == (rows is CHATS)
    assert edgewise.patch(rows, model, n=2, progress=False, **options).summary["patching"]


@torch.no_grad()
def test_track_says_when_the_base_model_lacks_only_the_format(tmp_path):
    base, tokenizer = tiny.hugging_face("llama", layers=1), tiny.tokenizer()
    save(tmp_path, {"base": base, "tuned": tiny.hugging_face("llama", 1, layers=1)})

    def prefers(prompt, right, wrong):
        logits = base(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1]
        return logits[tokenizer.encode(right)] > logits[tokenizer.encode(wrong)]

    def row(question, knows):
        plain, chat = f"<s>Q: {question}\nA: ", f"<s>[user]{question}</s>[assistant]"
        both = permutations(ascii_lowercase if question in "ab" else ascii_lowercase.upper(), 2)
        right, wrong = next(x for x in both if prefers(plain, *x) == knows and not prefers(chat, *x))
        return {"chosen": turns(question, right), "rejected": turns(question, wrong)}

    for knows, said in (True, "100% on the same examples as plain text. So it fails only"), (False, "do not show"):
        rows, models = [row(question, knows) for question in "abcd"], [tmp_path / "base", tmp_path / "tuned"]
        result = edgewise.track(rows, model=models, forced=True, method="eap-ig", steps=1, progress=False)
        assert said in result.summary["findings"][1]
