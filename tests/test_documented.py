"""Every flag, name, keyword and attribute that the README, the docs and the examples show still exists."""

import inspect
import json
import re
from pathlib import Path

import pytest

import edgewise
from edgewise.cli.commands import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("docs/*.ipynb"), *ROOT.glob("examples/*.py")]
FLAGS = {handler.kind.name: {each.flag for each in handler.flags().values()} | {"--help"} for handler in COMMANDS}
BENCHMARKS_FLAGS = {
    x for path in ROOT.glob("benchmarks/**/*.py") for x in re.findall(r'"(--[a-z-]+)"', path.read_text())
}
FUNCTIONS = "|".join(name for name in edgewise.__all__ if name != "EdgewiseError")
RESULTS = "run|result|found"
"""The names that the pages give to what a function returns."""


def text_of(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return text.replace("\\\n", "")


def has_flag(flags, flag):
    return flag in flags or flag.replace("--no-", "--") in flags


def has_attribute(kind, name):
    return hasattr(kind, name) or name in getattr(kind, "__dataclass_fields__", ()) or name in kind.__annotations__


def keywords_of_call(text, start):
    """Those of the call whose bracket opens before `start`, and not of the calls inside it."""
    depth, own = 1, ""
    for letter in text[start:]:
        depth += (letter in "([{") - (letter in ")]}")
        if not depth:
            break
        own += letter if depth == 1 else ""
    return re.findall(r"(?:^|,)\s*(\w+)=", re.sub(r'"[^"]*"', "", own))


def faults_in(text):
    for name, words in re.findall(rf"\bedgewise ({'|'.join(FLAGS)})\b([^`#|\n]*)", text):
        yield from (f"edgewise {name} {x}" for x in re.findall(r" (--[a-z-]+)", words) if not has_flag(FLAGS[name], x))
    every_flag = set().union(*FLAGS.values(), BENCHMARKS_FLAGS)
    yield from (flag for flag in re.findall(r"`(--[a-z-]+)", text) if not has_flag(every_flag, flag))
    for name in re.findall(r"(?<![\w/-])(?<!from )edgewise\.([A-Za-z]\w+)\b(?!-)", text):
        if name not in edgewise.__all__:
            yield f"edgewise.{name}"
    for call in re.finditer(rf"(?:edgewise\.|(?<![\w.`])|(?<=\| `))({FUNCTIONS})\(", text):
        taken = inspect.signature(getattr(edgewise, call[1])).parameters
        yield from (f"{call[1]}({name}=)" for name in keywords_of_call(text, call.end()) if name not in taken)
    for variable, name in re.findall(rf"(?<![\w./-])({RESULTS})\.(?!json|py)([a-z_]+)", text):
        if not any(has_attribute(kind, name) for kind in (edgewise.Run, edgewise.Pruned)):
            yield f"{variable}.{name}"
    for kind, row in re.findall(r"^\| `([A-Z]\w+)` \|(.*)", text, re.MULTILINE):
        if kind in edgewise.__all__ and "| class | has |" in text:
            names = set(re.findall(r"`([a-z_]+)(?:\(.*?\))?`", row)) - {"len", "other"}
            yield from (f"{kind}.{name}" for name in names if not has_attribute(getattr(edgewise, kind), name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_exists(page):
    assert not list(faults_in(text_of(page)))


def test_each_kind_of_fault_is_found():
    text = """edgewise patch ioi --blocks 2, or `--gone`.
edgewise.gone, edgewise.prune(run.circuit(a=1), gone=2), run.gone
| class | has |
| `Run` | `findings` and `lost(a)` |"""
    found = ["edgewise patch --blocks", "--gone", "edgewise.gone", "prune(gone=)", "run.gone", "Run.lost"]
    assert list(faults_in(text)) == found
