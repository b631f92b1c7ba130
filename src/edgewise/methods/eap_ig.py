"""EAP with integrated gradients: c(e) ≈ Δ · (1/m) Σₖ ∇L(corrupted + (k/m)(clean − corrupted)), for k = 0 … m − 1.

Δ is the source's corrupted output minus its clean one, the path runs between the two inputs' embeddings, and ∇L is
taken at the destination's input. The score is linear in ∇L, so the steps' gradients are summed before the product.

A corrupted input of another length has tokens that no embedding on that path stands for. What they add to the heads'
outputs (`Outputs.unmatched`) fades along the path too, so that it still leads from the corrupted run to the clean one.
"""

from contextlib import nullcontext

import torch

from edgewise.engine.batches import Batch
from edgewise.methods.experiment import Experiment, WithNodes
from edgewise.methods.neurons import NeuronProducts
from edgewise.models.decoder.gradients import Gradients
from edgewise.models.tensors import widen
from edgewise.options.groups import ScoringOptions

_STEPS_AT_ONCE = 8  # more steps are taken in turns, so that memory does not grow with them


def score(experiment: Experiment, batch: Batch, options: ScoringOptions) -> WithNodes:
    neurons, delta = NeuronProducts(experiment, batch), None
    with neurons.clean():
        clean, final = batch.run(batch.clean)
    metric, m, turns = experiment.metric_on(batch, final), options.steps, []
    if batch.unaligned:
        with neurons.ablated():
            delta = batch.run_corrupted()[0] - clean
    for first in range(0, m, _STEPS_AT_ONCE):
        gradients = Gradients()
        for k in range(m)[first : first + _STEPS_AT_ONCE]:
            embedding = torch.lerp(widen(batch.corrupted), widen(batch.clean), k / m).to(batch.clean.dtype)
            added = {name: x * (1 - k / m) for name, x in delta.unmatched.items()} if delta else {}
            with nullcontext() if delta else neurons.ablated(), neurons.differentiated():
                run = batch.backward(embedding, metric.objective, gradients, added)
            if k == 0:  # the corrupted run
                delta = delta or run.outputs() - clean
                del clean
            del run
        assert delta
        turns.append(batch.contract(delta, [gradients])[0])
    return WithNodes(sum(turns[1:], turns[0]).div_(m), None, neurons.mean(m))
