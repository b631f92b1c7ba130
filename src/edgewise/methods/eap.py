"""Edge attribution patching (EAP): c(e) ≈ Δ · ∇L, summed over positions.

Δ is the source's ablated output minus its clean one. ∇L is taken at the destination's input, on the clean run.
"""

from edgewise.engine.batches import Batch
from edgewise.errors import EdgewiseError
from edgewise.methods.experiment import Experiment
from edgewise.models.decoder.gradients import Gradients
from edgewise.models.tensors import Scores
from edgewise.options.groups import ScoringOptions


def score(experiment: Experiment, batch: Batch, options: ScoringOptions) -> Scores:
    metric, gradients = experiment.metric_on(batch), Gradients()
    clean = batch.backward(batch.clean, metric.objective, gradients).outputs()
    if metric.is_flat() and experiment.is_metric_flat:
        raise EdgewiseError(
            "The metric has no gradient on the clean run, as is so of any divergence from it, and eap would give "
            "only rounding error. Use the method eap-ig."
        )
    return batch.contract(experiment.ablated(batch) - clean, [gradients])[0]
