"""`reproduce`: a case study at the paper's size, or at a laptop's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.models.loading.folders import short_name
from edgewise.options.commands import TARGET_GAP, ReproduceOptions, TrainingOptions
from edgewise.options.fields import command
from edgewise.options.groups import DEFAULT_MODEL, HardwareOptions, ScoringOptions, WorkerOptions
from edgewise.options.loaded import Loaded, origin_of
from edgewise.progress import ProgressDisplay
from edgewise.recipes.claims import CaseStudy
from edgewise.recipes.paper import addition, boolean, chain_of_thought
from edgewise.store.store import Key, open_store, part_of
from edgewise.store.summaries import PaperReproduction
from edgewise.studies.results import Result, publish, with_command
from edgewise.studies.train import train_models
from edgewise.workers.pool import sharing_workers


@dataclass(frozen=True)
class Recipe:
    run: Callable[..., PaperReproduction]
    """Takes a `CaseStudy`, and the options that its signature names."""
    papers_models: tuple[str, ...]
    paper: dict[str, Any]
    quick: dict[str, Any]


# The paper does not say how many examples it scores, except that section 6 scores all of a cell's.
RECIPES = {
    "addition": Recipe(
        addition,
        ("google/gemma-2-2b",),
        paper={"digits": 8, "n": 1000, "accuracy_n": 1000},
        quick={"digits": 5, "n": 16, "accuracy_n": 32},
    ),
    "boolean": Recipe(
        boolean,
        ("microsoft/phi-1_5",),
        paper={"max_length": 9, "max_depth": 6, "n": 200, "accuracy_n": 1000},
        quick={"max_length": 5, "max_depth": 2, "n": 16, "accuracy_n": 100},
    ),
    "chain-of-thought": Recipe(
        chain_of_thought,
        ("meta-llama/Llama-3.1-8B", "google/gemma-2-9b"),
        paper={"n": 50, "max_new_tokens": 128, "data": None, "worked": None},
        quick={"n": 10, "max_new_tokens": 64, "data": None, "worked": None},
    ),
}
_DYCK_OPTIONS = ("seeds", "seed", "training_steps", "n", "device", "workers", "scheduler")
_METRIC = "kl"  # the paper's, in every case study
_COMMON_KINDS = ScoringOptions, HardwareOptions, WorkerOptions
_HARDWARE = {*HardwareOptions.own(), *WorkerOptions.own()}
"""These options only say where the work is done, so a run may resume with others."""


@command(ReproduceOptions)
def reproduce(options: ReproduceOptions) -> Result:
    """Run `addition`, `boolean`, `chain-of-thought` or `dyck`, and judge each of the publication's claims.

    The options are the flags of `edgewise reproduce`. Each run behind the result is saved in a folder within `out`.
    """
    recipe, model, tokenizer, quick = options.recipe, options.model, options.tokenizer, options.quick
    out, progress = options.out, options.progress
    given = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in options.given.items()
        if value is not None and name not in ("recipe", "model", "tokenizer", "quick", "out", "progress")
    }
    if recipe == "dyck":
        models = {name: value for name, value in (("model", model), ("tokenizer", tokenizer)) if value is not None}
        return _reproduce_dyck(options, given | models)
    chosen = RECIPES[recipe]
    if model is None:
        model = DEFAULT_MODEL if quick else chosen.papers_models[0]
    settings = {"seed": 0, **(chosen.quick if quick else chosen.paper), **given}
    for_recipe, for_every_run = _split(recipe, settings)
    settings["method"] = options.scoring.resolved(_METRIC, given, options.declared()).method
    for_every_run |= {"method": settings["method"], "model": model, "tokenizer": tokenizer, "progress": progress}

    if isinstance(model, Loaded) and not model._spec.scoring.bos:
        raise EdgewiseError("The paper's prompts start with a BOS. Give a model that was loaded without `bos=False`.")
    model = origin_of(model)
    name = str(model) if isinstance(model, str | Path) else getattr(model, "name_or_path", "") or "a model in memory"
    arguments = {"recipe": recipe, "model": name} | {k: v for k, v in settings.items() if k not in _HARDWARE}
    title = f"reproduce {recipe} {short_name(name)}"
    key = _key(arguments, "n", ["accuracy_n", "digits"])
    with sharing_workers(), open_store(out, title, key, ProgressDisplay(progress).say) as store:
        summary = chosen.run(CaseStudy(arguments, chosen.papers_models, for_every_run, store.folder), **for_recipe)
        summary = with_command(summary, options)
        return Result(summary, publish(summary, store.folder))


def _reproduce_dyck(call: ReproduceOptions, options: Mapping[str, Any]) -> Result:
    quick, out, progress = call.quick, call.out, ProgressDisplay(call.progress)
    if refused := [name for name in options if name not in _DYCK_OPTIONS]:
        raise EdgewiseError(f"The option {refused[0]} does not apply to the recipe dyck, which trains its own models.")
    # This imports PyTorch, which takes seconds, so any mistake in the options has been reported by now.
    from edgewise.recipes.dyck import GROUPS, QUICK, Seeds, folder_name, judged

    count, first = options.get("seeds", 1 if quick else 3), options.get("seed", 0)
    changed = {name: options[name] for name in ("training_steps", "n") if name in options}
    budget = (QUICK if quick else {}) | {name.removeprefix("training_"): value for name, value in changed.items()}
    seeds = range(first, first + count)
    # The longest trainings start first, so that no worker is left alone with one at the end.
    order = sorted(product(GROUPS, seeds), key=lambda model: -_work(TrainingOptions(**GROUPS[model[0]])))
    trainings = {(group, seed): TrainingOptions(**GROUPS[group] | budget, seed=seed) for group, seed in order}
    where = WorkerOptions.among(options)

    arguments = {"recipe": "dyck", "quick": quick, "seed": first, **changed, "seeds": count}
    with open_store(out, "reproduce dyck", _key(arguments, "seeds", ["training_steps"]), progress.say) as store:
        wanted = [(each, part_of(store.folder, folder_name(*key))) for key, each in trainings.items()]
        trained = train_models(wanted, TARGET_GAP, options.get("device"), where, progress)
        summaries = {key: summary for key, (summary, _) in zip(trainings, trained, strict=True)}
        models = {group: Seeds([summaries[group, seed] for seed in seeds]) for group in GROUPS}
        summary = with_command(judged(models, arguments), call)
        return Result(summary, publish(summary, store.folder))


def _key(arguments: Mapping[str, Any], growing: str, sizes: Sequence[str]) -> Key:
    """A finished recipe may go on to a larger value of `growing`. Its other `sizes` are free only until it finishes."""
    fixed = {name: value for name, value in arguments.items() if name not in (growing, *sizes)}
    return Key(fixed, {growing: arguments[growing], **{f"{name} {arguments.get(name)}": 1 for name in sizes}})


def _work(training: TrainingOptions) -> int:
    """It is greatest for the deepest nesting, whose sequences are the longest."""
    return training.steps * training.context * training.heads


def _split(recipe: str, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that the recipe's function takes, and those that each of its runs gets. Any other is refused."""
    _, *parameters = inspect.signature(RECIPES[recipe].run).parameters
    common = {key: value for key, value in settings.items() if any(key in kind.own() for kind in _COMMON_KINDS)}
    if refused := [key for key in settings if key not in parameters and key not in common]:
        raise EdgewiseError(f"The option {refused[0]} does not apply to the recipe {recipe}.")
    if common.get("accuracy_n") == 0:
        raise EdgewiseError("The recipes judge claims about accuracy, so accuracy_n cannot be 0.")
    return {key: settings[key] for key in parameters}, common
