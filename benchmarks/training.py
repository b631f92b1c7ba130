"""The time of a training step at the post's settings. `make bench-peers` sets it against TransformerLens."""

from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.measuring import Row, seconds
from edgewise.formation.gradients import add_by_autograd
from edgewise.formation.trainer import Trainer
from edgewise.options.commands import TrainingOptions


def step_seconds() -> float:
    """The median of five runs of ten steps, with the sampling of their batches."""
    trainer = Trainer(TrainingOptions(), torch.device("cpu"))
    trainer.run_to(10)
    return median(seconds(lambda: trainer.run_to(trainer.step + 10)) for _ in range(5)) / 10


def against_autograd() -> list[Row]:
    """The hand-written gradient is worth its code only while it is clearly faster than autograd."""
    by_hand = step_seconds()
    with patch("edgewise.formation.trainer.gradients_of", lambda model: nullcontext(partial(add_by_autograd, model))):
        by_autograd = step_seconds()
    return [Row("a training step: autograd's time over edgewise's", by_autograd / by_hand, "times", least=1.5)]
