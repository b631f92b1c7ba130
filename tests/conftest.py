from pathlib import Path

import pytest

from tests import tiny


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
