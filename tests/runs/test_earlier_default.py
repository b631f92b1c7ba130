"""Up to version 0.2.0 the default method was eap-ig under every metric. What it stored is never overwritten."""

import json
import shutil

import pytest

import edgewise
from edgewise.records import digest
from edgewise.store.folder import COPY, MARKER, read_marker, write_marker
from edgewise.store.output import NewIn
from edgewise.studies.invocation import invocation
from tests.runs import format_1, rig
from tests.runs.rig import assert_refused, files, shallow_model

pytestmark = pytest.mark.usefixtures("scored", "no_attention_patterns")

MEND = "To go on with that run, give `--method eap-ig`"


def lose_marker(folder):
    for name in MARKER, COPY:
        (folder / name).unlink(missing_ok=True)


@pytest.mark.parametrize("has_marker", [True, False])
def test_a_stored_run_refuses_its_command_until_that_names_the_method(tmp_path, has_marker):
    folder = shutil.copytree(format_1.FOLDER / "repeats", tmp_path / "run")
    if not has_marker:
        lose_marker(folder)

    def command(**options):
        return edgewise.circuit(format_1.ROWS, "edgewise/dyck-2", out=folder, progress=False, **options)

    assert_refused(folder, command, MEND)
    assert command(method="eap-ig").summary["arguments"]["method"] == "eap-ig"


def test_without_out_the_new_default_gets_a_folder_of_its_own(tmp_path):
    def command(**options):
        model = shallow_model()
        options |= {"digits": 1, "n": 2, "tokenizer": model.tokenizer.inner, "progress": False}
        return edgewise.circuit("addition", model.source, out=NewIn(tmp_path), **options).path

    earlier = command(method="eap-ig")
    before = files(earlier)
    assert command() == command(method="fisher") != earlier
    assert files(earlier) == before


def recipe(out, **options):
    model, sizes = shallow_model(), {"max_length": 3, "max_depth": 1, "n": 2, "accuracy_n": 1, "progress": False}
    return edgewise.reproduce("boolean", model.source, tokenizer=model.tokenizer.inner, out=out, **sizes | options)


@pytest.fixture(scope="module")
def unrecorded(tmp_path_factory):
    """A recipe's folder as version 0.2.0 left it: its name, its run.json and its arguments know of no method."""
    with pytest.MonkeyPatch.context() as patch:
        rig.in_small_pieces(patch)
        folder = recipe(NewIn(tmp_path_factory.mktemp("runs")), method="eap-ig").path
    marker, summary = read_marker(folder), json.loads((folder / "summary.json").read_text("utf-8"))
    del marker["method"], summary["arguments"]["method"]
    write_marker(folder, marker)
    (folder / "summary.json").write_text(json.dumps(summary), "utf-8")
    identity = {key: value for key, value in marker.items() if key not in ("format", "extent")}
    return folder.rename(folder.with_name(folder.name[:-6] + digest(identity)[:6]))


@pytest.fixture
def earlier(unrecorded, tmp_path):
    return shutil.copytree(unrecorded, tmp_path / unrecorded.name)


@pytest.mark.parametrize("lost", ["nothing", "summary", "marker"])
def test_a_recipes_folder_goes_on_only_by_eap_ig(earlier, scored, lost):
    if lost == "summary":  # as if it had been stopped
        (earlier / "summary.json").unlink()
    elif lost == "marker":
        lose_marker(earlier)
    assert_refused(earlier, lambda: recipe(earlier), MEND)
    assert recipe(earlier, method="eap-ig").summary["arguments"]["method"] == "eap-ig"
    assert not scored


def test_without_out_a_recipe_finds_its_folder_only_by_eap_ig(earlier, tmp_path):
    before, new = files(earlier), recipe(NewIn(tmp_path))
    assert new.path != earlier and files(earlier) == before
    assert {edgewise.load(each).summary["arguments"]["method"] for each in (new.path, new.path / "not")} == {"fisher"}
    assert recipe(NewIn(tmp_path), method="eap-ig").path == earlier


def test_the_footer_of_a_stored_run_names_its_method(earlier):
    summary = edgewise.load(earlier)._record
    named = summary.model_copy(
        update={"model": summary.model.model_copy(update={"source": "a/b", "own_tokenizer": False})}
    )
    for each in named, edgewise.load(format_1.FOLDER / "circuit")._record:
        assert "--method eap-ig" in invocation(each).commands[0]
