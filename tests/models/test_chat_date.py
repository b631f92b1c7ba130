from datetime import datetime

import pytest
from transformers.utils import chat_template_utils

import edgewise
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import load_model
from tests import tiny

# It asks whether there is a clock before it reads one, as Llama 3.2's template does.
GUARDED = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% else %}no clock{% endif %}"


def on_day(monkeypatch, day):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 1, day)

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def chat_run(template, out, n):
    options = {"digits": 1, "shots": 0, "steps": 1, "max_new_tokens": 2, "progress": False}
    tokenizer = tiny.tokenizer(chat_template=template)
    return edgewise.circuit(
        "addition", tiny.model("gpt2").source, tokenizer=tokenizer, chat=True, out=out, n=n, **options
    )


@pytest.mark.parametrize(
    ("start", "written"),
    [
        (GUARDED, "26 Jul 2024"),
        ("""{{ "On " + strftime_now( "%B %d, '%y" ) + " at " + strftime_now("%H:%M") }}""", "On July 26, '24 at 00:00"),
        ("{{ strftime_now('%Y年%m月') }}", "2024年07月"),
    ],
)
def test_a_template_is_given_the_same_date_on_any_day(start, written):
    tokenizer = load_model(tiny.model("gpt2").source, tiny.tokenizer(chat_template=start + tiny.CHAT)).tokenizer
    assert tokenizer.chat("hi") == f"{written}<s>[user]hi</s>[assistant]"
    assert tokenizer.inner.chat_template == start + tiny.CHAT


def test_a_chat_run_grows_on_the_next_day_and_records_its_date(tmp_path, monkeypatch):
    on_day(monkeypatch, 1)
    first = chat_run(GUARDED + tiny.CHAT, tmp_path, 2)
    on_day(monkeypatch, 2)
    grown = chat_run(GUARDED + tiny.CHAT, tmp_path, 3)
    assert grown.responses[:2].equals(first.responses)
    assert grown.summary["model"]["chat_date"] == "2024-07-26"
    assert any("2024-07-26" in notice for notice in grown.summary["notices"])


def test_a_computed_format_is_refused(tmp_path):
    with pytest.raises(EdgewiseError, match="cannot fix its date"):
        chat_run("{{ strftime_now('%d' + '%m') }}" + tiny.CHAT, tmp_path, 1)


def test_a_template_with_no_date_is_rendered_as_it_is_and_records_none(tmp_path):
    run = chat_run(tiny.CHAT, tmp_path, 1)
    assert "chat_date" not in run.summary["model"] and "date" not in (tmp_path / "run.json").read_text()
    assert run.responses["prompt"][0].startswith("<s>[user]")
