import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from edgewise.options.fields import NewIn
from edgewise.store.folder import Folder, Piece, locked
from edgewise.store.store import Key, Work, open_store
from edgewise.studies.results import report_again
from tests.runs.format_1 import FOLDER
from tests.runs.rig import files, study


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER / "stability", tmp_path / "run")


def test_a_newer_format_is_neither_read_nor_written_to(stored):
    marker = stored / "run.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 3}))
    before = files(stored)
    for use in edgewise.load, report_again, study:
        with pytest.raises(EdgewiseError, match=r"is in format 3, and this edgewise reads 2\. Upgrade"):
            use(stored)
    assert files(stored) == before


def test_a_piece_gives_back_its_arrays_and_its_record(tmp_path):
    tensors = {"turned": np.arange(6.0).reshape(2, 3).T, "scalar": np.array(3), "empty": np.zeros((0, 2), np.float32)}
    folder, record = Folder(tmp_path), {"text": "é \ud800", "list": [1, None]}
    assert folder.read_piece("seeds/1.5") is None
    written = folder.write_piece("seeds/1.5", Piece(tensors, record))
    piece = folder.read_piece("seeds/1.5")
    assert (piece.record, piece.reference, folder.pieces("seeds/*")) == (record, written.reference, ["seeds/1.5"])
    assert set(piece.tensors) == set(tensors)
    for name, array in tensors.items():
        np.testing.assert_array_equal(piece.tensors[name], array, strict=True)


def test_no_flipped_bit_gives_other_contents(tmp_path):
    folder = Folder(tmp_path)
    folder.write_piece("u", Piece({"a": np.arange(4.0).reshape(1, 4)}, {"b": 1}))
    whole, noticed = folder.piece_path("u").read_bytes(), 0
    for place in range(len(whole)):
        folder.piece_path("u").write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        noticed += folder.read_piece("u") is None
    assert noticed == len(whole)


def opened(out, **growing):
    return open_store(out, "title", Key({}, growing))


def finish(store):
    store.folder.finish({"format": 2, "command": "test"})


def test_a_lock_covers_one_folder_and_not_those_within(stored):
    with locked(stored), pytest.raises(EdgewiseError, match="in use"), locked(stored):
        pass
    with opened(stored.parent / "outer") as outer, opened(outer.folder.path / "inner") as inner:
        finish(inner)
    with locked(inner.folder.path):
        pass


def test_a_command_that_wrote_nothing_leaves_nothing(tmp_path):
    with opened(NewIn(tmp_path / "a/b")):
        pass
    assert not list(tmp_path.iterdir())


def test_a_finished_run_only_grows(tmp_path):
    for growing in {"n": 2, "rows": ["a"]}, {"n": 3, "rows": ["a", "b"], "more": 1}:
        with opened(tmp_path, **growing) as store:
            finish(store)
    for name, value in ("n", 2), ("rows", ["a"]), ("rows", ["b", "a", "c"]), ("more", None):
        smaller = {key: each for key, each in (growing | {name: value}).items() if each is not None}
        with pytest.raises(EdgewiseError, match=f"differs in: {name}"), opened(tmp_path, **smaller):
            pass


def test_a_job_runs_once_for_its_inputs_and_what_is_replaced_is_deleted(tmp_path):
    ran = []

    def job(number):
        ran.append(number)
        return Piece({}, {"square": number**2})

    for numbers in [1, 2, 1], [2, 3]:
        with opened(tmp_path) as store:
            pieces = store.map("square", [Work(number, partial(job, number)) for number in numbers])
            finish(store)
        assert [piece.record["square"] for piece in pieces] == [number**2 for number in numbers]
    assert ran == [1, 2, 3] and store.folder.pieces("pieces/*") == sorted(piece.name for piece in pieces)


def test_a_run_json_cannot_have_other_files_deleted(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    for _ in range(2):
        with opened(tmp_path / "run") as store:
            finish(store)
        marker = json.loads((tmp_path / "run/run.json").read_text())
        (tmp_path / "run/run.json").write_text(json.dumps(marker | {"pieces": ["../model"]}))
    assert (tmp_path / "model.safetensors").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EdgewiseError, match="Cannot write to"), opened(tmp_path / "file/run"):
        pass


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_never_runs_the_code_in_a_pickle(saved, tmp_path):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(Trap(tmp_path / "ran"), folder / "pytorch_model.bin")
    with pytest.raises(EdgewiseError, match="could run code"):
        study(model=folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["gpt2", "unheard-of"])
def test_loading_never_runs_a_models_own_code(saved, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder = shutil.copytree(saved("gpt2"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    changes = {
        "config.json": {"model_type": model_type, "auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.C", "own.C"]}},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    (folder / "custom_generate").mkdir()
    shutil.copy(folder / "own.py", folder / "custom_generate/generate.py")
    if model_type == "gpt2":
        assert study(model=folder, n=1).summary["n"] == 2
    else:
        with pytest.raises(EdgewiseError, match="code of its own, which edgewise never runs"):
            study(model=folder)
    assert not (tmp_path / "ran").exists()
