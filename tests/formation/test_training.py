import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import edgewise
from edgewise import EdgewiseError
from edgewise.formation.diagnostics import HeldOut
from edgewise.formation.languages import Dyck
from edgewise.models.loading.folders import SHIPPED, folder_of
from edgewise.models.loading.language_model import load_model
from edgewise.options.commands import TrainingOptions
from edgewise.options.fields import NewIn
from edgewise.store.folder import Folder
from edgewise.studies.train import Sweep
from tests import seams
from tests.formation.small import train

pytestmark = pytest.mark.unchecked_shapes


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    seams.no_figures(monkeypatch)


QUIET = {"progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("trained") / "run", m=3)


@pytest.fixture
def advanced(monkeypatch):
    """From which step to which the model is trained, from here on."""
    steps = []
    seams.watch_checkpoints(monkeypatch, lambda *between: steps.append(between))
    return steps


@contextmanager
def stopped_before(last):
    """The command ends where it would have saved the checkpoint at this step."""

    def stop(_, step):
        if step == last:
            raise seams.Stopped

    with pytest.MonkeyPatch.context() as patch, pytest.raises(seams.Stopped):
        seams.watch_checkpoints(patch, stop)
        yield


def stored_checkpoint(path, step):
    folder = Folder(path)
    pieces = map(folder.read_piece, folder.pieces("pieces/checkpoint-*"))
    (piece,) = (piece for piece in pieces if piece.record["step"] == step)
    return piece


def weights(folder):
    return {path.parent.name: path.read_bytes() for path in folder.glob("checkpoints/*/model.safetensors")}


def measured(result):
    return {key: value for key, value in result.summary.items() if key != "seconds_per_step"}


def test_the_summary_has_the_contracts_keys_and_the_gap_of_the_saved_model(trained):
    summary = json.loads((trained.path / "summary.json").read_text(), parse_constant=pytest.fail)
    held_out = HeldOut(Dyck(2, 3, 12), torch.device("cpu"), 1024)
    assert summary == edgewise.load(trained.path).summary == trained.summary
    assert summary["floor"] == Dyck(2, 3, 12).entropy() and summary["seconds_per_step"] > 0
    assert summary["gap"] == pytest.approx(held_out.gap(held_out.logits(load_model(trained.path, device="cpu").source)))
    assert [point["step"] for point in summary["checkpoints"]] == [0, 13, 20]
    assert summary["gap"] < summary["checkpoints"][0]["gap"]


def test_likeness_shares_no_examples_and_is_what_track_finds_in_the_runs_folder(trained):
    tracked = edgewise.track("dyck", checkpoints=trained.path, method="exact", n=4, **QUIET)
    points, series = trained.summary["checkpoints"], trained.summary["series"]["checkpoints"]
    for point, ours, theirs in zip(points, series, tracked.summary["checkpoints"], strict=True):
        assert (ours["name"], ours["changed"]) == (theirs["name"], theirs["changed"])
        assert ours["shares"] == pytest.approx(theirs["shares"], rel=1e-2)
        assert point["likeness"] == pytest.approx(theirs["likeness_to_last"]["value"], abs=0.01)
        assert point["likeness"] < spearmanr(point["circuit"], points[-1]["circuit"]).statistic
    assert all(subtask["likeness"] < 1 for subtask in points[-1]["subtasks"].values())


@pytest.mark.parametrize("partition", ["depth", "distance", "type"])
def test_a_checkpoints_circuits_are_those_that_stability_finds_in_its_folder(trained, partition):
    point, folder = trained.summary["checkpoints"][1], trained.path / "checkpoints/step-000013"
    run = edgewise.stability("dyck", folder, partition=partition, method="exact", n=4, **QUIET)
    assert run.summary["arguments"]["m"] == 3 and run.summary["arguments"]["context"] == 12
    assert set(run.subtasks.index) == {name for name in point["subtasks"] if name.startswith(partition)}
    assert run.summary["stability"]["value"] == pytest.approx(point["stability"][partition]["value"], abs=0.01)
    if partition == "depth":
        assert list(run.circuit().scores.index) == trained.summary["edges"]
        np.testing.assert_allclose(run.circuit().scores, point["circuit"], atol=1e-6)


def test_the_task_induction_takes_its_language_from_the_checkpoint(tmp_path):
    folder = train("induction", symbols=5, periods=[3, 4, 6], steps=2, checkpoints=[0], out=tmp_path).path
    run = edgewise.stability("induction", folder, partition="period", method="exact", n=4, **QUIET)
    assert [run.summary["arguments"][key] for key in ("symbols", "periods", "context")] == [5, "3,4,6", 12]
    assert list(run.subtasks.index) == ["period 3", "period 4", "period 6"]
    model, symbols = load_model(folder, device="cpu").source, "^_abcde"
    for row in run.responses.itertuples():
        logits = model(torch.tensor([[symbols.index(each) for each in ["^", *row.prompt.split()]]])).logits
        assert row.correct == (symbols[2 + logits[0, -1, 2:].argmax()] == row.answer.strip())
    assert edgewise.patch("induction", folder, n=4, **QUIET).summary["arguments"]["periods"] == "3,4,6"


def test_checkpoints_can_be_evaluated_exported_and_compared(trained, tmp_path):
    early, late = (
        edgewise.stability("dyck", m, n=4, **QUIET) for m in (trained.path / "checkpoints/step-000000", trained.path)
    )
    assert edgewise.evaluate(late, 52, progress=False)["faithfulness"] == pytest.approx(1, abs=1e-4)
    assert len(edgewise.compare({"early": early, "late": late}).summary["runs"]) == 2
    edgewise.export(late, tmp_path / "circuit.json", top=52)
    assert edgewise.read_mib(tmp_path / "circuit.json")[1].overlap(late.circuit().top(52)) == 1
    with pytest.raises(EdgewiseError, match=r"no token for some of .* Its tokens are: \^ _ \( \) \[ \]"):
        edgewise.circuit("ioi", trained.path, n=1, **QUIET)


def test_a_checkpoint_works_as_any_hugging_face_model(trained):
    model = load_model(trained.path, device="cpu")
    tokenizer = model.tokenizer.inner
    inputs = tokenizer(["( [", "(()"], return_tensors="pt", padding=True)
    assert inputs["input_ids"].tolist() == [[0, 2, 4, 1], [0, 2, 2, 3]]
    torch.testing.assert_close(
        model.source(**inputs).logits[0, :3], model.source(inputs["input_ids"][:1, :3]).logits[0]
    )
    with pytest.raises(EdgewiseError, match="on the right only"):
        model.source(**tokenizer(["([", "(()"], return_tensors="pt", padding=True, padding_side="left"))


def test_a_longer_run_goes_on_from_a_shorter_one_to_the_same_result(trained, tmp_path, advanced):
    train(out=tmp_path, m=3, steps=17)
    longer = train(out=tmp_path, m=3)
    assert advanced == [(0, 0), (0, 13), (13, 17), (17, 20)]
    assert [point for point in longer.summary["checkpoints"] if point["step"] != 17] == trained.summary["checkpoints"]
    assert weights(tmp_path)["step-000020"] == weights(trained.path)["step-000020"]


def test_an_interrupted_run_resumes(trained, tmp_path, advanced):
    with stopped_before(20):
        train(out=tmp_path, m=3)
    assert measured(train(out=tmp_path, m=3)) == measured(trained)
    assert advanced == [(0, 0), (0, 13), (13, 20)]


def test_a_finished_run_does_no_work_and_keeps_all_that_it_has(trained, tmp_path, monkeypatch):
    folder = shutil.copytree(trained.path, tmp_path / "run")
    pieces, written = sorted(folder.glob("pieces/*")), []
    seams.watch_writes(monkeypatch, written.append)
    assert train(out=folder, m=3).summary == trained.summary
    assert set(written) == {"run.json", "summary.json", "report.html"}
    assert sorted(folder.glob("pieces/*")) == pieces and len(pieces) == 4


def test_a_damaged_state_or_model_is_made_again(trained, tmp_path, advanced):
    folder = shutil.copytree(trained.path, tmp_path / "run")
    state = Folder(folder).piece_path(stored_checkpoint(folder, 13).name)
    state.write_bytes(state.read_bytes()[:-9] + bytes(9))
    (folder / "checkpoints/step-000020/model.safetensors").write_bytes(b"cut short")
    assert measured(train(out=folder, m=3)) == measured(trained)
    assert advanced == [(0, 13)] and weights(folder) == weights(trained.path)


@pytest.mark.parametrize("change", [{"steps": 15}, {"seed": 1}, {"norm": False}])
def test_another_run_is_refused(trained, change):
    before = weights(trained.path)
    with pytest.raises(EdgewiseError, match=f"differs in: {next(iter(change))}"):
        train(out=trained.path, m=3, **change)
    assert weights(trained.path) == before


def test_a_sweep_holds_the_runs_that_would_be_trained_alone(trained, tmp_path, advanced):
    train(out=tmp_path, m=3, heads=[2, 3], seed=range(2), steps=13)
    with pytest.raises(EdgewiseError, match="differs in: seed"):
        train(out=tmp_path, m=3, heads=[2, 3], seed=[1, 2])
    swept = train(out=tmp_path, m=3, heads=[2, 3, 1], seed=range(2), target_gap=5)
    assert len(advanced) == 6 * 3
    assert [each["folder"] for each in swept.summary["models"]] == [
        f"k-2-m-3-heads-{h}-seed-{s}" for h in "231" for s in "01"
    ]
    assert (
        weights(tmp_path / "k-2-m-3-heads-3-seed-0")
        == weights(trained.path)
        != weights(tmp_path / "k-2-m-3-heads-3-seed-1")
    )
    assert swept.findings[2].startswith("heads=3: 2 of 2 seeds reached a gap of 5")


def test_a_value_that_was_added_to_a_sweep_by_mistake_can_be_taken_back(tmp_path):
    first = train(out=tmp_path, seed=[0, 1], steps=1)
    with stopped_before(1):
        train(out=tmp_path, seed=range(9), steps=1)
    with pytest.raises(EdgewiseError, match="differs in: seed 0"):
        train(out=tmp_path, seed=[1, 2], steps=1)
    assert train(out=tmp_path, seed=[0, 1], steps=1).summary == first.summary


def test_a_run_kept_in_the_folder_of_another_is_not_part_of_it(tmp_path):
    first = train(out=tmp_path, steps=2)
    train(out=tmp_path / "longer", steps=3, checkpoints=[1])
    assert train(out=tmp_path, steps=2).summary == first.summary


def test_a_sweep_gains_an_axis_and_is_no_model_itself(tmp_path, advanced):
    train(out=tmp_path, heads=[1, 2], steps=1)
    assert len(train(out=tmp_path, heads=[1, 2], seed=[0, 1], steps=1).summary["models"]) == 4
    assert advanced == [(0, 0), (0, 1)] * 4
    with pytest.raises(EdgewiseError, match=r"such as .*k-2-m-8-heads-1-seed-0"):
        edgewise.patch("dyck", tmp_path)


def test_a_run_that_was_stopped_can_end_at_its_last_checkpoint(trained, tmp_path, advanced):
    with stopped_before(21):
        train(out=tmp_path, m=3, steps=10**6, checkpoints=[0, 13, 20, 21])
    with pytest.raises(EdgewiseError, match="last checkpoint, which is at step 20"):
        train(out=tmp_path, m=3, steps=19)
    assert measured(train(out=tmp_path, m=3)) == measured(trained)
    assert advanced == [(0, 0), (0, 13), (13, 20)]


def test_a_checkpoint_can_be_added_on_the_way(tmp_path, advanced):
    train(out=tmp_path, steps=60, checkpoints=[0])
    added = train(out=tmp_path, steps=60, checkpoints=[55])
    assert advanced == [(0, 0), (0, 60), (0, 55)]
    assert measured(added) == measured(train(steps=60, checkpoints=[0, 55]))
    assert added.summary["strayed"] == []


def test_an_added_checkpoint_that_took_another_course_is_named(tmp_path):
    first = train(out=tmp_path, seed=[0, 1], steps=60, checkpoints=[0]).summary["models"][0]
    folder, start = Folder(tmp_path / first["folder"]), stored_checkpoint(tmp_path / first["folder"], 0)
    start.tensors["model.lm_head.weight"] *= -3
    other = start._replace(checksum="").sealed()
    folder.delete_pieces([start.name])
    folder.write_piece(start.name.replace(start.checksum[:8], other.checksum[:8]), other)
    swept = train(out=tmp_path, seed=[0, 1], steps=60, checkpoints=[55, 57])
    assert swept.summary["arguments"]["checkpoints"] == [0, 55, 57] and first["folder"] in swept.findings[-1]
    added = edgewise.load(tmp_path / first["folder"])
    assert added.summary["strayed"] == [55, 57] and added.summary["curve"] == first["curve"]
    assert any(finding.startswith("What was added later, at step 55 and 57,") for finding in added.findings)


def test_scores_keep_their_checkpoint_when_its_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(out="~/model", steps=2)
    scores = edgewise.circuit("dyck", "~/model", out=NewIn(tmp_path), n=2, **QUIET).path
    before = edgewise.evaluate(scores, 20, **QUIET)
    train(out="~/model", steps=4)
    assert edgewise.evaluate(scores, 20, **QUIET) == before
    assert edgewise.load(scores).summary["title"].endswith("step-000002")
    assert scores.name.startswith("dyck-2-model-step-000002-")
    edgewise.export(scores, "~/circuit.json", top=20)
    assert edgewise.evaluate(scores, circuit="~/circuit.json", **QUIET) == before


@pytest.mark.parametrize("name", ["format-1/sweep/k-2-m-2-heads-2-seed-0", "release-0.2/train"])
def test_a_folder_of_an_earlier_release_serves_as_a_model(name):
    folder = Path(__file__).parents[1] / "runs" / name
    found = edgewise.patch("dyck", folder, n=32, **QUIET).summary
    assert Path(found["model"]["source"]) == folder / "checkpoints/step-000003"
    assert found["patching"]["clean"] == pytest.approx(edgewise.load(folder).summary["patching"]["clean"], abs=1e-6)


def test_no_folder_hides_the_shipped_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "dyck-2", SHIPPED:
        (tmp_path / name).mkdir(parents=True)
    assert edgewise.patch("dyck", n=2, **QUIET).summary["model"]["source"] == SHIPPED
    shutil.copytree(folder_of(SHIPPED), SHIPPED, dirs_exist_ok=True)
    assert edgewise.patch("dyck", f"./{SHIPPED}", n=2, **QUIET).summary["model"]["source"] == str(tmp_path / SHIPPED)


def test_withheld_distances_are_set_against_the_others():
    last = train(withhold_distances=[3]).summary["checkpoints"][-1]
    assert last["withheld"]["subtasks"] == ["distance 3"]
    assert last["withheld"]["accuracy"] == last["subtasks"]["distance 3"]["accuracy"]
    assert -1 <= last["withheld"]["similarity"]["value"] < 1


@pytest.mark.parametrize(
    "options",
    [
        {"language": "induction", "periods": [2, 3, 4, 5, 6], "symbols": 2},
        {"k": 1, "norm": False},
        {"k": 6, "layers": 1, "heads": 1, "n": 1},
        {"m": 1, "context": 4, "layers": 3, "d_model": 2, "withhold_depths": 1},
    ],
    ids=str,
)
def test_unusual_models_are_measured_and_reported(options, tmp_path):
    with torch.inference_mode():
        result = train(out=tmp_path, steps=2, **options)
    assert 0 < result.summary["gap"] < 3
    assert f"{result.summary['gap']:.4f}" in (tmp_path / "report.html").read_text()


def test_checkpoints_are_dense_early_and_a_sweep_over_m_has_room_for_it():
    assert TrainingOptions(steps=120).schedule == [0, 10, 15, 20, 30, 40, 50, 70, 100, 120]
    assert TrainingOptions(steps=20_000).schedule[:21] == TrainingOptions().schedule
    assert [training.context for training in Sweep("dyck", {"m": [8, 16, 32]}).trainings] == [48, 96, 192]
    assert [training.context for training in Sweep("dyck", {"m": [8, 16], "context": 70}).trainings] == [70, 70]


def test_divergence_is_named():
    with pytest.raises(EdgewiseError, match="diverged by step 13"):
        train(learning_rate=1e20, norm=False)


def test_the_shipped_checkpoint_has_converged():
    held_out = HeldOut(Dyck(2, 8, 64), torch.device("cpu"))
    assert held_out.gap(held_out.logits(load_model(SHIPPED, device="cpu").source)) < 0.005
    assert sum(path.stat().st_size for path in folder_of(SHIPPED).iterdir()) < 400_000
