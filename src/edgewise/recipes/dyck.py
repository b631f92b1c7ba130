"""The Dyck post: train its models with several seeds, and set its claims and tables beside them."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from edgewise.errors import EdgewiseError
from edgewise.options.commands import JudgingOptions, TrainingOptions
from edgewise.options.fields import options_from, whole_number
from edgewise.options.groups import ClusterOptions
from edgewise.recipes.case_study import recipe_key
from edgewise.recipes.claims import by_seed, judge, tally
from edgewise.recipes.dyck_models import GROUPS, MAIN, POST_STEPS, QUICK, Seeds, folder_name
from edgewise.store.claims import StoredTable
from edgewise.store.formation import DyckReproduction
from edgewise.store.keys import Out
from edgewise.store.store import open_store
from edgewise.studies.results import Result, publish
from edgewise.studies.training import train_models
from edgewise.terminal import ProgressDisplay

OPTIONS = ("seeds", "seed", "training_steps", "n", "device", "workers", "scheduler")


def reproduce_dyck(quick: bool, out: Out | None, progress: ProgressDisplay, options: Mapping[str, Any]) -> Result:
    if refused := [name for name in options if name not in OPTIONS]:
        raise EdgewiseError(f"The option {refused[0]} does not apply to the recipe dyck, which trains its own models.")
    count = whole_number("seeds", options.get("seeds", 1 if quick else 3), 1)
    first = whole_number("seed", options.get("seed", 0))
    changed = {name: options[name] for name in ("training_steps", "n") if name in options}
    budget = (QUICK if quick else {}) | {name.removeprefix("training_"): value for name, value in changed.items()}
    seeds = range(first, first + count)
    # The longest trainings start first, so that no worker is left alone with one at the end.
    order = sorted(product(GROUPS, seeds), key=lambda model: -_work(TrainingOptions(**GROUPS[model[0]])))
    trainings = {(group, seed): TrainingOptions(**GROUPS[group] | budget, seed=seed) for group, seed in order}
    cluster = options_from(ClusterOptions, options)

    arguments = {"recipe": "dyck", "quick": quick, "seed": first, **changed, "seeds": count}
    with open_store(out, "reproduce dyck", recipe_key(arguments, "seeds", ["training_steps"])) as store:
        folder = store.folder
        wanted = [(each, folder.path / folder_name(*key) if folder else None) for key, each in trainings.items()]
        trained = train_models(wanted, JudgingOptions.target_gap, options.get("device"), cluster, progress)
        summaries = {key: summary for key, (summary, _) in zip(trainings, trained, strict=True)}
        models = {group: Seeds([summaries[group, seed] for seed in seeds]) for group in GROUPS}
        summary = judged(models, arguments)
        return Result(summary, publish(summary, folder))


def _work(training: TrainingOptions) -> int:
    """It is greatest for the deepest nesting, whose sequences are the longest."""
    return training.steps * training.context * training.heads


def judged(models: Mapping[str, Seeds], arguments: dict[str, Any]) -> DyckReproduction:
    from edgewise.formation.summary import swept_model  # these import PyTorch
    from edgewise.recipes.dyck_claims import language_claims, model_claims

    about_models, caveats = list(model_claims(models)), []
    if arguments["quick"] or "training_steps" in arguments:
        about_models = [judge(claim.claim, claim.measured) for claim in about_models]
        caveats.append("These are not the post's budgets, so no claim about a trained model is judged.")
    claims = [*language_claims(), *about_models]
    return DyckReproduction(
        command="reproduce",
        title="Circuit formation in Dyck-(k, m)",
        arguments=arguments,
        claims=claims,
        findings=[tally(claims), *caveats, *_beyond_the_post(models)],
        tables=[_heads_table(models[MAIN]), _width_table(models["Dyck-2, 2 heads"], models[MAIN])],
        models=[
            swept_model(folder_name(group, summary.arguments["seed"]), group, summary)
            for group, seeds in models.items()
            for summary in seeds.summaries
        ],
    )


def _heads_table(seeds: Seeds) -> StoredTable:
    scores = ("bracket_match", "bracket_match_predicting", "type_match", "previous_token", "copying")
    figures = np.stack([*map(seeds.heads, scores), seeds.recovery("swap"), seeds.recovery("prediction")], -1)
    rows = [
        [str(seeds.summaries[i].arguments["seed"]), f"a{layer}.h{head}", *(f"{x:.2f}" for x in figures[i, layer, head])]
        for i, layer, head in np.ndindex(figures.shape[:3])
    ]
    columns = ["bracket-match", "predicting", "type-match", "previous token", "copying", "at swap", "at prediction"]
    caption = "The last two columns are the shares of the logit difference that patching a head recovers."
    return StoredTable(title=f"The heads of {MAIN}", caption=caption, columns=["seed", "head", *columns], rows=rows)


def _width_table(two_heads: Seeds, three_heads: Seeds) -> StoredTable:
    rows = [
        [
            f"{seeds.summaries[0].arguments['heads']} heads, {seeds.checkpoints[0].step:,} steps",
            by_seed(seeds.gap),
            by_seed(seeds.layers("depth_correlation")[:, 0]),
            by_seed(seeds.heads("copying")[:, 1]),
            by_seed(seeds.heads("type_match")[:, 1].max(1)),
        ]
        for seeds in (two_heads.at(POST_STEPS), two_heads, three_heads)
    ]
    columns = ["model", "gap", "depth correlation", "copying in layer 1", "highest type-match"]
    return StoredTable(
        title="Two heads against three", caption="Semicolons part the seeds.", columns=columns, rows=rows
    )


def _beyond_the_post(models: Mapping[str, Seeds]) -> Iterator[str]:
    for group in "induction, one period", "induction, periods 8-32":
        yield (
            f"{group.capitalize()}: the highest induction scores in layers 0 and 1 are "
            f"{by_seed(models[group].heads('induction').max(2))}, and the accuracy under unseen periods is "
            f"{by_seed(models[group].figure('accuracy_at_other_periods'))}."
        )
    for group in MAIN, "distances 9-15 withheld":
        last = models[group].checkpoints
        yield (
            f"{group.capitalize()}: at distances 9-15 the closing bracket's accuracy is "
            f"{by_seed(checkpoint.subtasks['distance 9-15'].accuracy for checkpoint in last)}, and stability by "
            f"distance is {by_seed(checkpoint.stability['distance'].value for checkpoint in last)}."
        )
