"""Loading from the hub, against a stand-in for it that opens no socket."""

import hashlib
import json
import socket
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils._http import default_client_factory

import edgewise
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import load_model
from tests import tiny
from tests.variants import adapted, adopt, peft

pytestmark = pytest.mark.unchecked_shapes

httpx = pytest.importorskip("httpx2")
FIRST, SECOND = "a" * 40, "b" * 40


def save_as_bin(folder, seed=0):
    model = tiny.hugging_face("phi", seed)
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository, `lab/model`, with `.bin` weights that differ between its two commits."""
    commits = {commit: save_as_bin(tmp_path / commit, seed) for seed, commit in enumerate([FIRST, SECOND])}
    hub = SimpleNamespace(main=FIRST, then=FIRST, error=None, conversions=[], commits=commits, branches={})

    def answer(request):
        path = request.url.path
        if hub.error:
            return httpx.Response(401, headers={"X-Error-Code": hub.error})
        if path.startswith("/api/"):
            return httpx.Response(200, json=[] if "/tree/" in path else {"id": "lab/model", "sha": hub.main})
        repository, _, rest = path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        main = hub.adapter if repository == "/lab/adapter" else hub.main
        commit = (hub.branches | {"main": main}).get(revision, revision)
        if not (file := commits[commit] / name).is_file():
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if name.startswith("tokenizer"):
            hub.main = hub.then
        content = file.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)

    def converting(*arguments, **options):
        hub.conversions.append(arguments)
        return None, None, False

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The test opened a socket."))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", converting)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def test_bin_weights_are_loaded_from_the_recorded_commit_and_the_hub_is_not_asked_to_convert_them(hub):
    hub.then = SECOND  # someone pushes while the model is loading
    model = load_model("lab/model", device="cpu")
    assert (model.revision, hub.main, hub.conversions) == (FIRST, SECOND, [])
    assert model.checksum == tiny.model("phi", "float32").checksum


def test_a_run_on_bin_weights_finds_them_again_after_the_repository_has_moved_on(hub):
    run = edgewise.circuit("addition", "lab/model", digits=1, n=1, accuracy_n=0, progress=False)
    hub.main = hub.then = SECOND
    assert edgewise.evaluate(run, 10**6, random=0, progress=False)["faithfulness"] == 1


def test_an_adapter_on_the_hub_is_found_again_at_its_commit(hub, tmp_path):
    models = [adapted(tiny.hugging_face("phi"), peft.LoraConfig(r=2), seed) for seed in (1, 2)]
    for commit, model in zip(["c" * 40, "d" * 40], models, strict=True):
        model.peft_config["default"].base_model_name_or_path = "lab/model"
        hub.commits[commit] = tmp_path / commit
        model.save_pretrained(hub.commits[commit], save_embedding_layers=False)
    hub.adapter = "c" * 40
    loaded = load_model("lab/adapter")
    assert (loaded.revision, loaded.notices) == (
        hub.adapter,
        (f"The adapter's base model is lab/model@{FIRST}.",),
    )
    assert loaded.checksum == adopt(models[0]).checksum

    run = edgewise.circuit("addition", "lab/adapter", digits=1, n=1, accuracy_n=0, progress=False)
    hub.adapter = "d" * 40
    assert edgewise.evaluate(run, 10**6, random=0, progress=False)["faithfulness"] == pytest.approx(1, abs=1e-4)
    hub.main = hub.then = SECOND
    with pytest.raises(EdgewiseError, match="not those that the run scored"):
        edgewise.evaluate(run, 10, progress=False)


def test_revisions_are_tracked_in_order_of_step_and_one_that_has_moved_is_scored_again(hub, tmp_path):
    def track():
        models = [f"lab/model@step{step}" for step in (1000, 8, 64)]
        result = edgewise.track("addition", models, digits=1, n=2, accuracy_n=0, out=tmp_path / "out", progress=False)
        return [(c["step"], c["model"]["revision"], c["same_weights_as"]) for c in result.summary["checkpoints"]]

    hub.branches = {"step8": FIRST, "step64": SECOND, "step1000": SECOND}
    assert track() == [(8, FIRST, None), (64, SECOND, None), (1000, SECOND, "lab/model@step64")]
    hub.branches["step64"] = FIRST
    assert track() == [(8, FIRST, None), (64, FIRST, "lab/model@step8"), (1000, SECOND, None)]


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard_of", "auto_map": classes}))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    with pytest.raises(EdgewiseError, match=r"code of its own, which edgewise never runs.*`model=`"):
        load_model(tmp_path)
    assert not (tmp_path / "mark").exists()


def test_a_repository_without_a_config_is_named(hub):
    (hub.commits[FIRST] / "config.json").unlink()
    with pytest.raises(EdgewiseError, match=r"has no config\.json"):
        load_model("lab/model")


@pytest.mark.parametrize(
    ("error", "mend"),
    [("GatedRepo", r"gated\. Accept its terms at .*lab/model.*hf auth login"), ("RepoNotFound", "hf auth login")],
)
def test_a_gated_or_private_model_keeps_its_mend(hub, error, mend):
    hub.error = error
    with pytest.raises(EdgewiseError, match=mend):
        load_model("lab/model")


class Marking:
    """Unpickling it in the ordinary way makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_only_tensors_are_read_from_a_bin_file(tmp_path):
    assert load_model(save_as_bin(tmp_path)).checksum == tiny.model("phi", "float32").checksum
    torch.save({"weight": Marking(tmp_path / "mark")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(EdgewiseError, match="objects other than tensors"):
        load_model(tmp_path)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("kept", [0, 10, 5000, -10])
def test_a_bin_file_that_was_cut_short_is_refused(tmp_path, kept):
    file = save_as_bin(tmp_path) / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(EdgewiseError, match="Cannot load the model"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        RuntimeError("unable to mmap 8 bytes from file <model.safetensors>: Cannot allocate memory (12)"),
        MemoryError(),
    ],
)
@pytest.mark.parametrize(("step", "seed"), [("from_pretrained", None), ("from_config", 0), ("check", None)])
def test_running_out_of_memory_while_loading_gives_a_mend(saved, monkeypatch, error, step, seed):
    def failing(*arguments, **options):
        raise error

    folder = saved("llama")
    where = (
        "edgewise.models.decoder.tracing.check_whole"
        if step == "check"
        else f"transformers.AutoModelForCausalLM.{step}"
    )
    monkeypatch.setattr(where, failing)
    with pytest.raises(EdgewiseError, match=r"Memory ran out while loading .* in float32.*--dtype bfloat16"):
        load_model(folder, random_seed=seed)
