"""The fixtures import PyTorch themselves, so that the process which only hands out tests starts without it."""

import gc
from pathlib import Path

import jaxtyping
import pytest

WHOLE_COMMANDS = {"cli", "recipes", "report", "runs", "studies"}
"""The folders whose tests run whole commands, and so the engine thousands of times."""


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit the million objects that the imports made
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_survivors():
    """A study collects garbage whenever it changes its model. That need not visit what earlier modules cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def loaded_models():
    return {}


@pytest.fixture(scope="module", autouse=True)
def quick_commands(request, loaded_models):
    """Tests of whole commands load each of the shared tiny models only once, and leave tensors' shapes unchecked."""
    from tests import seams, tiny

    def once(load):
        def load_once(source, tokenizer, **options):
            if not tiny.is_shared(source, tokenizer):
                return load(source, tokenizer, **options)
            key = source, id(tokenizer), repr(options)
            return loaded_models.get(key) or loaded_models.setdefault(key, load(source, tokenizer, **options))

        return load_once

    with pytest.MonkeyPatch.context() as patch:
        if runs_commands := request.path.parent.name in WHOLE_COMMANDS:
            seams.wrap_loading(patch, once)
        if runs_commands or request.node.get_closest_marker("unchecked_shapes"):
            patch.setattr(jaxtyping.config, "jaxtyping_disable", True)
        yield


@pytest.fixture
def few_figures(monkeypatch):
    """Building a page's charts takes longer than a tiny study. So only a test's first page of each kind has any."""
    from tests import seams

    seams.no_figures(monkeypatch, but_first=True)


@pytest.fixture
def no_attention_patterns(monkeypatch):
    """For tests of long prompts that do not look at the explorer, whose patterns would take a third of their time."""
    from tests import seams

    seams.no_attention_patterns(monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def hidden_gpu():
    """Tests expect the CPU's defaults, here and in the processes that they start. `visible_gpu` undoes this."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()  # while it can still be seen
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture
def visible_gpu(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", torch.cuda.is_initialized)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")  # a device map counts the cards by it


def pytest_generate_tests(metafunc):
    """A test that takes a `family`, and lists none itself, runs on every tiny family."""
    from tests import tiny

    listed = [str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize")]
    if "family" in metafunc.fixturenames and not any("family" in names for names in listed):
        metafunc.parametrize("family", tiny.CONFIGS)


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference scores are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model of a family."""
    from tests import tiny

    root = tmp_path_factory.mktemp("models")

    def save(family, seed=0, layers=3):
        folder = root / f"{layers}-layers" / f"{family}-{seed}"
        if not folder.exists():
            tiny.hugging_face(family, seed, layers).save_pretrained(folder)
            tiny.tokenizer().save_pretrained(folder)
        tiny.SHARED.add(str(folder))
        return str(folder)

    return save
