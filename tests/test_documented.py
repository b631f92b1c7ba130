"""The README and the manual: their examples run, and the flags, names and pages that their prose mentions exist.

tests/report/test_notebook.py runs the tutorial, and tests/documented/test_earlier_names.py has the names of 0.2.0.
"""

import inspect
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import edgewise
from edgewise.cli.commands import COMMANDS
from edgewise.cli.main import app
from tests import seams
from tests.documented import stand_ins

pytestmark = pytest.mark.unchecked_shapes

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.ipynb"), *ROOT.glob("examples/*.py")]
NOT_RUN = {
    "pip install .": "tests/test_package.py builds the wheel, and runs it outside the checkout.",
    "make demo": "It makes an environment. Its command is the README's first.",
    "make test": "It runs this test.",
    "from dask_jobqueue": "It needs Slurm. tests/runs/test_workers.py checks its settings.",
    '"""Gradient × output': "tests/methods/test_protocol.py adds it to a copy of the package.",
    '"gradient-x-output"': "The same test adds this entry.",
}
"""How each example starts that is not run here, and the reason."""
FLAGS = {handler.kind.name: {each.flag for each in handler.flags().values()} | {"--help"} for handler in COMMANDS}
BENCHMARKS_FLAGS = {
    x for path in ROOT.glob("benchmarks/**/*.py") for x in re.findall(r'"(--[a-z-]+)"', path.read_text())
}
FUNCTIONS = "|".join(name for name in edgewise.__all__ if name != "EdgewiseError")
RESULTS = "run|result"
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
    for name in re.findall(r"(?<![\w/-])(?<!from )(?<!:: )edgewise\.([A-Za-z]\w+)\b(?!-)", text):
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


def examples_in(text):
    """In order, as (language, code). Each shell command is one, and so is a table that has a task's header."""
    for language, code in re.findall(r"^```(.*)\n((?:.*\n)*?)```$", text, re.MULTILINE):
        assert language in ("sh", "python", "text") or language.startswith("{"), f"This has no language: {code}"
        if language == "sh":
            yield from ((language, line) for line in code.splitlines() if shlex.split(line, comments=True))
        elif language == "python" or code.startswith("clean,"):
            yield language, code


def run_examples(examples):
    names = {}
    for language, code in examples:
        if code.startswith(tuple(NOT_RUN)):
            continue
        print(code)  # pytest shows it beside a failure
        if language == "python":
            exec(code, names)
        elif language == "text":
            Path("shown.csv").write_text(code)
            edgewise.circuit("shown.csv", positions="spans" in code)
        else:
            program, *words = shlex.split(code, comments=True)
            assert program == "edgewise"
            assert not app(words, standalone_mode=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    stand_ins.save_models(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture
def follow(models, tmp_path, monkeypatch):
    """Runs a page's examples in one folder and one namespace, as a reader would."""

    def run(text):
        blocks = "".join(f"```{language}\n{code.rstrip()}\n```\n" for language, code in examples_in(text))
        examples = examples_in(stand_ins.with_models(blocks, models, tmp_path))
        stand_ins.write_files(tmp_path)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            run_examples(examples)

    def of_stand_ins(load):
        def load_once(source, tokenizer, **options):
            if not isinstance(source, str | Path):
                return load(source, tokenizer, **options)
            assert Path(source).exists() or source == "edgewise/dyck-2", f"{source} has no stand-in."
            key = str(source), id(tokenizer), repr(options)
            return loaded.get(key) or loaded.setdefault(key, load(source, tokenizer, **options))

        loaded = {}
        return load_once

    monkeypatch.chdir(tmp_path)
    stand_ins.shrink(monkeypatch)
    seams.wrap_loading(monkeypatch, of_stand_ins)
    seams.no_page(monkeypatch)
    seams.no_attention_patterns(monkeypatch)
    seams.few_sequences(monkeypatch)
    return run


@pytest.mark.parametrize("page", [page for page in MANUAL if list(examples_in(text_of(page)))], ids=lambda p: p.name)
def test_the_examples_of_a_page_run(page, follow):
    follow(text_of(page))


@pytest.mark.parametrize(
    ("language", "code", "cause"),
    [
        ("sh", "edgewise circuit ioi --gone", "No such option"),
        ("sh", "edgewise circuit ioi --n 0", "n must be"),
        ("sh", "edgewise circuit ioi --model no/such-model", "has no stand-in"),
        ("python", "import edgewise; edgewise.circuit('pairs.csv').summary['gone']", "gone"),
        ("python", "import edgewise; edgewise.PatchableModel('openai-community/gpt2').logits('a', ablate='m12')", "12"),
        (
            "python",
            "import edgewise; edgewise.PatchableModel('openai-community/gpt2').logits('a', ablate='a9.h12')",
            "h12",
        ),
    ],
)
def test_a_wrong_example_fails(language, code, cause, follow, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Exception, match=cause):
        follow(f"```{language}\n{code}\n```")


def test_each_example_that_is_not_run_is_still_shown():
    shown = [code for page in MANUAL for _, code in examples_in(text_of(page))]
    assert all(sum(code.startswith(start) for code in shown) == 1 for start in NOT_RUN)
    assert "/edgewise stability look-alikes\n" in (ROOT / "Makefile").read_text()


def test_the_reference_is_written_from_the_code():
    filled = runpy.run_path(str(ROOT / "docs/reference/generated.py"))["filled"]
    pages = {page.stem: filled(page.read_text()) for page in ROOT.glob("docs/reference/*.md")}
    shown = (pages["commands"] + pages["tasks"]).replace("[no-]", "")
    flags = [each.flag for handler in COMMANDS for name, each in handler.flags().items() if name != handler.argument]
    assert [flag for flag in flags if flag not in shown] == []
    assert "Its metric is `prob-diff`" in pages["tasks"]
    assert "KL ≈ ½ δᵀ F δ" in pages["rules"]
    assert re.search(r"`weakest_link`.*the first to break as α rises", pages["summary"], re.IGNORECASE)


def test_every_page_that_is_mentioned_exists():
    for page in (page for page in PAGES if page.suffix != ".py"):
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
    for source in (path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")):
        assert all((ROOT / path).exists() for path in re.findall(r"\bdocs/[\w/-]+\.\w+", source.read_text())), source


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
