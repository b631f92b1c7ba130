from pathlib import Path

import pytest
import torch

from tests import tiny


@pytest.fixture(scope="session", autouse=True)
def hidden_gpu():
    """Tests expect the CPU's defaults, here and in the processes that they start. Those of CUDA undo this."""
    if torch.cuda.is_available():
        torch.cuda.init()  # while it can still be seen
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(params=list(tiny.CONFIGS))
def family(request):
    return request.param


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference scores are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model of a family."""
    root = tmp_path_factory.mktemp("models")

    def save(family, seed=0):
        folder = root / f"{family}-{seed}"
        if not folder.exists():
            tiny.hugging_face(family, seed).save_pretrained(folder)
            tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    return save
