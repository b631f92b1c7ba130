"""Edge attribution patching (EAP): c(e) ≈ Δ · ∇L, summed over positions.

Δ is the source's ablated output minus its clean one. ∇L is taken at the destination's input, on the clean run.
"""

from edgewise.engine.batches import Batch
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment, WithNodes
from edgewise.methods.neurons import NeuronProducts
from edgewise.models.decoder.gradients import Gradients
from edgewise.options.groups import ScoringOptions


def score(experiment: Experiment, batch: Batch, options: ScoringOptions) -> WithNodes:
    metric, gradients, neurons = experiment.metric_on(batch), Gradients(), NeuronProducts(experiment, batch)
    with neurons.ablated():
        ablated = experiment.ablated(batch)
    with neurons.clean(), neurons.differentiated():
        clean = batch.backward(batch.clean, metric.objective, gradients).outputs()
    if metric.is_flat() and experiment.is_metric_flat:
        raise EdgewiseError(
            "The metric has no gradient on the clean run, as is so of any divergence from it, and eap would give "
            "only rounding error. Use the method eap-ig."
        )
    return WithNodes(batch.contract(ablated - clean, [gradients])[0], None, neurons.mean(1))
