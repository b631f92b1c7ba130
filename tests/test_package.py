"""The project as a user gets it: the wheel, an example study, and the order of its imports."""

import ast
import os
import re
import runpy
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import edgewise

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_outside_the_checkout_and_needs_no_imaging_library(tmp_path, saved):
    """transformers itself imports Pillow wherever that is installed, so here it is hidden."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/edgewise/py.typed").exists()
    model = saved("llama", layers=1)
    command = ["stability", "addition", "--model", model, "--digits", "2", "--n", "3", "--out", "run"]
    code = "import sys; sys.modules.update(PIL=None, torchvision=None); "
    code += "import edgewise.cli.main as cli; print(cli.__file__); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for words in command, ["explain", "a cat sat on a", "--model", model, "--out", "one"]:
        done = subprocess.run(
            [sys.executable, "-c", code, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(str(tmp_path / "site"))
    assert "The model predicts" in (tmp_path / "one/report.html").read_text()
    assert "Stability over 4 subtasks" in (tmp_path / "run/report.html").read_text()


def test_the_example_study(tmp_path, saved, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", saved("llama", layers=1), "4"])
    runpy.run_path(str(ROOT / "examples/variable_lookup.py"), run_name="__main__")
    assert "on 'last of 3': 1.00" in capsys.readouterr().out  # 5,000 edges are all of this model's
    assert edgewise.load("runs/variable-lookup").summary["contrast"]["a"] == [f"first of {n}" for n in (2, 3, 4, 5)]


def test_a_folder_imports_only_from_those_before_it():
    order = [
        "options",
        "circuits",
        "tasks",
        "stats",
        "models",
        "engine",
        "methods",
        "store",
        "workers",
        "findings",
        "pipeline",
        "formation",
        "report",
    ]
    order += ["studies", "recipes", "cli"]
    for path in (ROOT / "src/edgewise").glob("*/**/*.py"):
        own = path.relative_to(ROOT / "src/edgewise").parts[0]
        imported = re.findall(r"from edgewise\.(\w+)", path.read_text())
        assert all(order.index(name) <= order.index(own) for name in set(imported) & set(order)), path


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    paths = (ROOT / "src").rglob("*.py")
    modules = {".".join(p.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): p for p in paths}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import."
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in modules else node.module for name in names)

    graph = {name: set(imported(path)) & modules.keys() for name, path in modules.items()}
    assert "edgewise.engine.pairs" in graph["edgewise.engine.batches"]
    TopologicalSorter(graph).prepare()  # its error names the modules of a circle
