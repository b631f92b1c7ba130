"""`PatchableModel.score_features`: the features' scores on a task's pairs, and the test of the top ones by patching."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.options.commands import CircuitOptions
from edgewise.options.fields import Numbers, checked_value, whole_number
from edgewise.options.groups import HardwareOptions
from edgewise.options.interventions import FeatureOptions
from edgewise.pipeline.plan import plan_study
from edgewise.pipeline.reloading import options_under, own_options, reload_scorer, reload_task
from edgewise.progress import ProgressDisplay, progress_share
from edgewise.stats.estimates import Floats
from edgewise.studies.results import Run, frame
from edgewise.text import counted, listed, visible

if TYPE_CHECKING:
    import pandas as pd

    from edgewise.engine.edits import Edits
    from edgewise.engine.pairs import Pair
    from edgewise.models.features import Dictionary
    from edgewise.workers.scorer import Scorer


@dataclass(frozen=True, eq=False)
class _Subtask:
    weight: float
    pairs: "Sequence[Pair]"
    scores: Floats
    of_choosing: Floats
    """The mean scores of the blocks that `_chooses`."""


@dataclass(frozen=True, eq=False, repr=False)
class FeatureScores:
    """The mean change in the metric when a feature, or an autoencoder's error, is patched from the corrupted prompt."""

    _scorer: "Scorer"
    _dictionaries: "Mapping[str, Dictionary]"
    _subtasks: Mapping[str, _Subtask]
    _progress: bool
    notices: list[str]

    @cached_property
    def subtasks(self) -> "pd.DataFrame":
        """A row for each feature and error, and a column for each subtask."""
        sizes = {place: each.size for place, each in self._dictionaries.items()}
        names = [f"{place}.f{i}" if i < n else f"{place}.error" for place, n in sizes.items() for i in range(n + 1)]
        return frame({name: each.scores for name, each in self._subtasks.items()}, index=names)

    @cached_property
    def scores(self) -> "pd.Series[float]":
        """The whole task's, which are the subtasks' mean by weight."""
        weights = np.array([each.weight for each in self._subtasks.values()])
        return self.subtasks.dot(weights / weights.sum()).rename("score")

    def top(self, k: int = 20) -> "pd.Series[float]":
        """The `k` largest scores by size. Its index can be given to `patch` or `ablate`."""
        return self.scores.sort_values(key=abs, ascending=False, kind="stable").head(whole_number("k", k))

    def evaluate(self, top: int | Iterable[int] = (10, 100, 1000)) -> "pd.DataFrame":
        """Patch the `top` features exactly, and say what share of the corruption's effect on the metric that `moved`.

        Half of the examples choose the features, and those of the rest that share no prompt with them test these.
        `random` is what as many random features move, of those with a score. The last rows patch every feature, and
        only the errors.
        """
        from edgewise.methods.features import patch_features
        from edgewise.pipeline.held_out import Linking, count_once

        sizes = [whole_number("top", size, 1) for size in checked_value("top", top, Numbers)]
        held_out, scores = self._held_out(), sum(each.weight * each.of_choosing for each in self._subtasks.values())
        is_error = np.concatenate([np.arange(each.size + 1) == each.size for each in self._dictionaries.values()])
        scored = np.flatnonzero(np.where(is_error, 0, scores))
        ranked, shuffled = scored[np.argsort(-np.abs(scores)[scored])], np.random.default_rng(0).permutation(scored)
        chosen = {f"top {size}": ranked[:size] for size in sizes}
        chosen |= {"all features": np.flatnonzero(~is_error), "errors": np.flatnonzero(is_error)}
        patches = [self._patch(units) for units in (*chosen.values(), *(shuffled[:size] for size in sizes))]
        with ProgressDisplay(self._progress).bar("Patching features") as on_progress:
            everyone = [pair for pairs in held_out.values() for pair in pairs]
            pairs, values = self._scorer.measure(everyone, partial(patch_features, patches=patches), on_progress)
        weights = np.array([self._subtasks[pair.subtask].weight / len(held_out[pair.subtask]) for pair in pairs])
        moved, errors = _shares(values.numpy(), weights, count_once(pairs, Linking.NEITHER))
        n, counts = len(chosen), [int((~is_error[units]).sum()) for units in chosen.values()]
        columns = {"features": counts, "moved": moved[:n], "error": errors[:n], "random": [*moved[n:], np.nan, np.nan]}
        return frame(columns, index=list(chosen)).assign(n=len({(pair.subtask, pair.index) for pair in pairs}))

    def __repr__(self) -> str:
        n = len({(pair.subtask, pair.index) for each in self._subtasks.values() for pair in each.pairs})
        where = f"at {listed(list(self._dictionaries))}, under {self._scorer.options.metric_name}"
        title = f"The largest scores of the features {where} on {counted(n, 'example')}:"
        return visible("\n".join([title, self.top(10).to_string(float_format="{:.3g}".format), *self.notices]))

    def _held_out(self) -> "dict[str, list[Pair]]":
        from edgewise.pipeline.held_out import keep_apart

        pairs = {name: each.pairs for name, each in self._subtasks.items()}
        choosing = {name: [pair for pair in own if _chooses(pair.block)] for name, own in pairs.items()}
        has_baseline = len({pair.prompt_tokens[1] for own in pairs.values() for pair in own}) == 1
        _, unseen = keep_apart([choosing, pairs], has_baseline)
        if not (held_out := {name: own for name, own in unseen.items() if own}):
            raise EdgewiseError(
                "Features are tested on examples that share no prompt with those that chose them, and there are none. "
                "Score more examples, each with prompts of its own."
            )
        return held_out

    def _patch(self, units: np.ndarray) -> "Edits":
        from edgewise.engine.edits import Basis, Edits, Mix

        sizes = [each.size + 1 for each in self._dictionaries.values()]
        donated, mixes = np.bincount(units, minlength=sum(sizes)).astype(float), dict[Basis, Mix]()
        for place, own in zip(self._dictionaries, np.split(donated, np.cumsum(sizes)[:-1]), strict=True):
            parts: dict[Basis, Floats] = {(place, "f"): own[:-1], (place, "error"): own[-1:]}
            mixes |= {basis: Mix(1 - part, part, 0 * part) for basis, part in parts.items() if part.any()}
        return Edits(self._dictionaries, mixes)


def _chooses(block: int) -> bool:
    """A row's partner and shots are in its own block, so the halves are made of whole blocks."""
    return block % 2 == 0


def _shares(values: Floats, weights: Floats, clusters: np.ndarray) -> tuple[Floats, Floats]:
    """Each patch's mean change over the corruption's, and the standard error of that ratio, to first order."""
    (whole, *changes), n = (values[1:] - values[0]) * weights, clusters.max() + 1
    span = whole.sum() or np.nan
    shares = np.sum(changes, 1) / span
    residuals = [np.bincount(clusters, change - share * whole) for change, share in zip(changes, shares, strict=True)]
    return shares, np.linalg.norm(residuals, axis=1) / abs(span) * np.sqrt(n / ((n - 1) or np.nan))


def score_features(model: Any, dictionaries: "Mapping[str, Dictionary]", options: FeatureOptions) -> FeatureScores:
    from edgewise.methods import features
    from edgewise.methods.scoring import block_rows, pairs_in_blocks, sum_blocks

    read = _pairs_of_run if isinstance(options.task, Run) else _pairs_of_task
    scorer, by_subtask, weights, notices = read(model, options)
    scoring = options.scoring.replace(seed=scorer.options.seed)
    score, subtasks = partial(features.score, dictionaries=dictionaries, options=scoring), {}
    with ProgressDisplay(options.progress).bar("Scoring features") as on_progress:
        for name, pairs in by_subtask.items():
            step = progress_share(on_progress, 1 / len(by_subtask))
            (sums,) = scorer.measure(pairs, lambda each, step: sum_blocks(each, score, step, by_block=True), step)
            blocks, counts = sums.double().numpy(), pairs_in_blocks(pairs)
            chooses = np.array([_chooses(block) for _, block in block_rows(pairs)])
            of_choosing = blocks[chooses].sum(0) / max(counts[chooses].sum(), 1)
            subtasks[name] = _Subtask(weights[name], pairs, blocks.sum(0) / len(pairs), of_choosing)
    return FeatureScores(scorer, dictionaries, subtasks, options.progress, notices)


_Pairs = tuple["Scorer", "dict[str, list[Pair]]", dict[str, float], list[str]]
"""A scorer, each subtask's pairs and its weight, and notices."""


def _pairs_of_task(model: Any, options: FeatureOptions) -> _Pairs:
    from edgewise.findings.circuit import pair_notices
    from edgewise.pipeline.examples import check_token_ids, draw_examples, examples_with_ids
    from edgewise.pipeline.pairs import make_pairs
    from edgewise.workers.scorer import load_scorer

    given = {name: value for name, value in options.given.items() if name != "subtask"}
    plan = plan_study(CircuitOptions.of(**given, model=model))
    if not (subtasks := [each for each in plan.task.subtasks if options.subtask in (None, each.name)]):
        raise EdgewiseError(f"The task has no subtask {options.subtask!r}. It has {listed(list(plan.sizes))}.")
    scorer, sizes = load_scorer(plan.model), plan.sizes
    drawn = [draw_examples(scorer, plan.task, x, range(sizes[x.name]), n_blocks=plan.blocks[x.name]) for x in subtasks]
    notices = [*plan.task.notes, *check_token_ids(scorer, examples_with_ids(drawn))]
    made = {each.name: make_pairs(scorer, each) for each in drawn}
    pairs, (first, *others) = [pair for own, _ in made.values() for pair in own], (out for _, out in made.values())
    resized, merged = sum(pair.resized for pair in pairs), sum(pair.merged for pair in pairs)
    notices += pair_notices(sum(sizes[name] for name in made), sum(others, first), resized, merged)
    if not pairs:
        raise EdgewiseError(" ".join(["No example gives two different prompts to patch between.", *notices]))
    weights = {each.name: each.weight for each in subtasks}
    return scorer, {name: own for name, (own, _) in made.items() if own}, weights, notices


def _pairs_of_run(model: Any, options: FeatureOptions) -> _Pairs:
    from edgewise.pipeline.redraw import pairs_to_evaluate

    run, summary = options.task, options.task._record
    if unfit := options.given.keys() - {"task", "subtask", "metric", "probes", "progress"}:
        raise EdgewiseError(f"A run has its pairs already, so `{min(unfit)}` does not apply. Give the task instead.")
    if summary.arguments.ablation != "corrupted":
        raise EdgewiseError(
            f"Features are patched from corrupted prompts, and this run used {summary.arguments.ablation} ablation. "
            "Give the task instead."
        )
    objects = {**run._python_objects, "model": model}
    scoring = options_under(summary, options.metric) if options.metric else own_options(summary, objects)
    scorer = reload_scorer(summary, run._scores, objects, HardwareOptions(), scoring)
    task = partial(reload_task, summary, objects)
    pairs, notices = pairs_to_evaluate(scorer, task, run._scores, options.subtask, fresh=False)
    return scorer, pairs, {each.name: each.record.weight for each in run._scores.scored()}, notices
