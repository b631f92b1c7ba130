"""Training runs that take a fraction of a second."""

from contextlib import contextmanager

import pytest

import edgewise
from tests import seams

OPTIONS = {"context": 12, "d_head": 4, "batch_size": 8, "steps": 20, "checkpoints": [0, 13], "n": 4, "device": "cpu"}
FLAGS = ["--context", 12, "--d-head", 4, "--batch-size", 8, "--checkpoints", "0,13", "--n", 4, "--device", "cpu"]


@contextmanager
def few_sequences():
    with pytest.MonkeyPatch.context() as patch:
        seams.few_sequences(patch)
        yield


def train(language="dyck", **options):
    with few_sequences():
        return edgewise.train(language, progress=False, **OPTIONS | options)
