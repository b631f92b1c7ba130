import json
import shutil

import numpy as np
import pytest
import torch
from edgewise.store.output import open_output

import edgewise
from edgewise import EdgewiseError
from edgewise.store.folder import Folder, locked
from edgewise.store.keys import NewIn
from edgewise.studies.results import report_again
from tests.runs.format_1 import FOLDER
from tests.runs.rig import files, study


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER / "stability", tmp_path / "run")


def test_a_newer_format_is_neither_read_nor_written_to(stored):
    marker = stored / "run.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 2}))
    before = files(stored)
    for use in edgewise.load, report_again, study:
        with pytest.raises(EdgewiseError, match=r"is in format 2, and this edgewise reads 1\. Upgrade"):
            use(stored)
    assert files(stored) == before


def test_a_unit_gives_back_its_arrays_and_its_record(tmp_path):
    tensors = {"turned": np.arange(6.0).reshape(2, 3).T, "scalar": np.array(3), "empty": np.zeros((0, 2), np.float32)}
    folder, record = Folder(tmp_path), {"text": "é \ud800", "list": [1, None]}
    assert folder.read_piece("seeds/1.5") is None
    checksum = folder.write_piece("seeds/1.5", tensors, record)
    unit = folder.read_piece("seeds/1.5")
    assert (unit.record, unit.checksum, folder.units("seeds/*")) == (record, checksum, ["seeds/1.5"])
    assert set(unit.tensors) == set(tensors)
    for name, array in tensors.items():
        np.testing.assert_array_equal(unit.tensors[name], array, strict=True)


def test_no_flipped_bit_gives_other_contents(tmp_path):
    folder = Folder(tmp_path)
    folder.write_piece("u", {"a": np.arange(4.0).reshape(1, 4)}, {"b": 1})
    whole, noticed = folder.piece_path("u").read_bytes(), 0
    for place in range(len(whole)):
        folder.piece_path("u").write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        noticed += folder.read_piece("u") is None
    assert noticed == len(whole)


def test_a_lock_covers_one_folder_and_not_those_within(stored):
    with locked(stored), pytest.raises(EdgewiseError, match="in use"), locked(stored):
        pass
    with open_output(stored.parent / "outer", "", {}) as outer, open_output(outer.path / "inner", "", {}) as inner:
        inner.write("summary.json", {})
    with locked(inner.path):
        pass


def test_a_claim_that_wrote_nothing_leaves_nothing(tmp_path):
    with open_output(NewIn(tmp_path / "a/b"), "title", {}):
        pass
    assert not list(tmp_path.iterdir())


def test_an_extent_of_numbers_only_grows(tmp_path):
    for extent in {"n": 2, "size": None}, {"n": 3, "size": None}:
        with open_output(tmp_path, "", {}, extent) as folder:
            folder.write("summary.json", {})
    for extent, key in ({"n": 2, "size": None}, "n"), ({"n": 3, "size": 5}, "size"):
        with pytest.raises(EdgewiseError, match=f"differs in: {key}"), open_output(tmp_path, "", {}, extent):
            pass


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EdgewiseError, match="Cannot write to"), open_output(tmp_path / "file/run", "", {}):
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
