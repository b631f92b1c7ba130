from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.ipynb"


@pytest.fixture(scope="module")
def shown_as_html(saved, tmp_path_factory):
    """Executes the tutorial on a tiny model, and gives each cell's HTML by its source."""
    folder, notebook = tmp_path_factory.mktemp("tutorial"), nbformat.read(TUTORIAL, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        cell.source = cell.source.replace("openai-community/gpt2", saved("llama", layers=1)).replace("N = 24", "N = 4")
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    assert (folder / "similarity.pdf").read_bytes().startswith(b"%PDF")
    return {
        cell.source: cell.outputs[-1].get("data", {}).get("text/html") for cell in notebook.cells if cell.get("outputs")
    }


def test_the_tutorial_runs(shown_as_html):
    assert "Stability over 2 subtasks" in shown_as_html["run"]
    assert "<table" in shown_as_html['run.tables["Subtasks"]']
    assert "Patched whole, a0.h" in next(
        html for cell, html in shown_as_html.items() if 'run.describe(head, "verb")' in cell
    )


def test_a_chart_draws_itself_offline_in_a_frame_of_its_own_height(shown_as_html, show, tmp_path):
    (tmp_path / "notebook.html").write_text(shown_as_html['run.charts["overlay"]'], encoding="utf-8")
    shown = show(tmp_path / "notebook.html")
    shown.choose("overlay", "shown", "5")
    assert 5 <= len(shown.marks("overlay", "line")) <= 10
    shown.page.wait_for_function("innerHeight - document.documentElement.offsetHeight == 1")
