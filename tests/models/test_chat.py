"""Where a chat template puts the reply, and which tokens go first. The templates are written after real ones."""

import pytest
from tokenizers import processors

import edgewise
from edgewise import EdgewiseError, Example, Prompting, Subtask, Task
from edgewise.models.loading import language_model as loading
from edgewise.models.tokenizer import ChatTemplate
from tests import tiny
from tests.runs.format_1 import as_format_1

pytestmark = pytest.mark.unchecked_shapes
MODEL = tiny.model("gpt2").source


def template(start, asked, reply):
    turns = "{% for m in messages %}[{{ m.role }}]{{ '" + reply + "' if m.role == 'assistant' }}{{ m.content }}</s>"
    return start + turns + "{% endfor %}{% if add_generation_prompt %}[assistant]" + asked + "{% endif %}"


PLAIN, NO_BOS = template("<s>", "", ""), template("", "", "")
CHANNELS, THINKING = template("<s>", "", "(final)"), template("<s>", "<think>", "")


def study(tokenizer, prompt="a:", prompting=Prompting(), **options):  # noqa: B008
    rows = [Example(prompt.replace("a:", f"{x}:"), x, corrupted=prompt.replace("a:", f"{y}:")) for x, y in ("ab", "cd")]
    task = Task("t", [Subtask("s", rows)], prompting=prompting)
    return edgewise.circuit(task, MODEL, tokenizer=tokenizer, steps=1, max_new_tokens=1, progress=False, **options)


def scored(run):
    return "".join(run.summary["examples"][0]["tokens"])


def adding(start, **special):
    tokenizer = tiny.tokenizer(**special)
    ids = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(start, special_tokens=ids)
    return tokenizer


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        (NO_BOS, "[user]a:</s>[assistant]"),
        (CHANNELS, "<s>[user]a:</s>[assistant](final)"),
        (THINKING, "<s>[user]a:</s>[assistant]"),
    ],
    ids=["no BOS", "channels", "thinking"],
)
def test_the_answer_is_scored_where_the_template_puts_a_reply(chat, expected):
    tokenizer = tiny.tokenizer(chat_template=chat)
    assert scored(study(tokenizer, chat=True)) == expected
    assert len(edgewise.PatchableModel(MODEL, tokenizer=tokenizer, chat=True).logits("a:")) == len(
        tokenizer.encode(expected)
    )


@pytest.mark.parametrize(
    ("chat", "written", "expected"),
    [
        (PLAIN, "<s>[user]a:</s>[assistant]", "<s>[user]a:</s>[assistant]"),
        (PLAIN, "[user]a:</s>[assistant]\n", "<s>[user]a:</s>[assistant]"),
        (PLAIN, "<s>[system]x</s>[user]a:</s>[assistant]", "<s>[system]x</s>[user]a:</s>[assistant]"),
        (CHANNELS, "<s>[user]a:</s>[assistant]", "<s>[user]a:</s>[assistant](final)"),
        (THINKING, "<s>[user]a:</s>[assistant]<think>", "<s>[user]a:</s>[assistant]"),
    ],
)
def test_a_prompt_that_has_the_template_does_not_get_it_again(chat, written, expected):
    assert scored(study(tiny.tokenizer(chat_template=chat), written, chat=True)) == expected


@pytest.mark.parametrize("written", ["<s>[user]a:</s>", "<s>[user]a:</s>[assistant]It is", "x [user]a:</s>[assistant]"])
def test_a_part_of_a_conversation_is_refused(written):
    with pytest.raises(EdgewiseError, match="not a whole conversation"):
        study(tiny.tokenizer(chat_template=PLAIN), written, chat=True)


def test_shots_are_refused_before_a_prompt_that_has_the_template():
    with pytest.raises(EdgewiseError, match="have the chat template already"):
        study(tiny.tokenizer(), "<s>[user]a:</s>[assistant]", Prompting(style="few-shot", shots=1), chat=True)


@pytest.mark.parametrize("chat", ["[user]{{ messages[0].content }}[assistant]", "{{ raise_exception('No.') }}"])
def test_a_template_that_writes_no_reply_is_refused(chat):
    with pytest.raises(EdgewiseError, match="write the whole prompts yourself"):
        study(tiny.tokenizer(chat_template=chat), chat=True)


@pytest.mark.parametrize(
    ("added", "bos", "start"),
    [("</s> $A", "<s>", "</s>"), ("</s> <s> $A </s>", "<s>", "</s><s>"), ("$A </s>", "<s>", "<s>")],
)
def test_a_prompt_starts_as_the_tokenizer_starts_it(added, bos, start):
    tokenizer = adding(added, bos_token=bos)
    assert scored(study(tokenizer)) == scored(study(tokenizer, start + "a:")) == start + "a:"
    assert scored(study(tokenizer, bos=False)) == "a:"


@pytest.mark.parametrize("chat", [None, NO_BOS, CHANNELS, THINKING])
def test_a_run_that_was_stored_with_other_tokens_is_neither_grown_nor_evaluated(chat, tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer(chat_template=chat) if chat else adding("</s> $A")
    with monkeypatch.context() as earlier:
        earlier.setattr(loading, "first_tokens", lambda *_: (0,))
        earlier.setattr(ChatTemplate, "opening", lambda self, prompt: self._rendered(user=prompt))
        stored = study(tokenizer, chat=bool(chat), out=tmp_path)
    with pytest.raises(EdgewiseError, match="holds a different run"):
        study(tokenizer, chat=bool(chat), out=tmp_path)
    assert edgewise.load(tmp_path).summary == stored.summary
    with pytest.raises(EdgewiseError, match="Score the task again"):
        edgewise.evaluate(as_format_1(stored), 5, model=MODEL, tokenizer=tokenizer, progress=False)
    assert edgewise.evaluate(study(tokenizer, chat=bool(chat)), 5, progress=False)
