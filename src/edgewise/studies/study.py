"""`circuit` and `stability`: score every subtask of a task on a model, and sum up."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from edgewise.errors import EdgewiseError
from edgewise.models.loading import Model
from edgewise.options import deal
from edgewise.runs.folder import Folder, Json, Out, claimed, digest
from edgewise.stats.settings import Analysis
from edgewise.studies.analysis import summed_up
from edgewise.studies.faithfulness import fresh_samples, transfer_matrix
from edgewise.studies.inputs import TaskSpec, fitted, size_of, source_of, task_of
from edgewise.studies.progress import Progress, duration, part
from edgewise.studies.records import Scored, notices
from edgewise.studies.results import Run, header, publish
from edgewise.studies.sampling import Sample
from edgewise.studies.scoring import edges_of, exact_seconds, score
from edgewise.studies.settings import DEFAULT_MODEL, Hardware, Scoring
from edgewise.studies.setup import model_notices, set_up
from edgewise.studies.verification import verification
from edgewise.tasks.registry import TaskOptions
from edgewise.tasks.task import Task


def circuit(
    task: TaskSpec,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    out: Out | None = None,
    verify: int = 0,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Score every edge of `model` on `task`. `run.circuit()` of the result is the soft circuit.

    `task` is a `Task`, a built-in name or a file. `model` is a hub name, `name@revision`, a folder, or a Hugging
    Face model, which is left as it was found. `out` is a folder to save the run in. `verify` patches that many
    top edges, and as many random ones, exactly. `options` are the flags of `edgewise circuit`.
    """
    settings = deal(options, TaskOptions, Scoring, Hardware)
    return _study(task, model, tokenizer, out, verify, False, Progress(progress), *settings)


def stability(
    task: TaskSpec,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    out: Out | None = None,
    verify: int = 0,
    transfer: bool = False,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Find each subtask's circuit, and say how alike they are, given their noise.

    The arguments are those of `circuit`, and `options` the flags of `edgewise stability`. `transfer` also runs
    each subtask's hard circuit on fresh examples of every subtask.
    """
    settings = deal(options, TaskOptions, Scoring, Hardware, Analysis)
    return _study(task, model, tokenizer, out, verify, transfer, Progress(progress), *settings)


def _study(
    spec: TaskSpec,
    source: Any,
    tokenizer: Any,
    out: Out | None,
    verify: int,
    transfer: bool,
    progress: Progress,
    task_options: TaskOptions,
    scoring: Scoring,
    hardware: Hardware,
    analysis: Analysis | None = None,
) -> Run:
    task_options = fitted(spec, task_options, source)
    task = task_of(spec, task_options, scoring.seed)
    scoring = replace(scoring, metric=scoring.metric or task.metric)
    sizes = [size_of(spec, subtask, scoring) for subtask in task.subtasks]
    _check(task, scoring, analysis, verify)
    patches = bool(verify) or scoring.method == "exact"
    setup = set_up(source, tokenizer, scoring, hardware, patches)
    model, graph = setup.model, setup.model.transformer.graph
    edges_of(scoring, graph)

    started = perf_counter()
    samples = [Sample(setup, task, subtask, range(n)) for subtask, n in zip(task.subtasks, sizes, strict=True)]
    seconds = perf_counter() - started
    fresh = fresh_samples(setup, task, {s.subtask.name: len(s.indices) for s in samples}) if transfer else {}

    command = "stability" if analysis else "circuit"
    title = f"{task.name} on {model.name}{', with random weights' * scoring.random_weights}"
    arguments = _plain(scoring) | {"metric": scoring.metric_name}
    identity = {"command": command, **_identity(samples), **arguments}
    with claimed(out, f"{task.name} {Path(model.name).name}", identity) as folder:
        subtasks = _score_all(samples, folder, progress)
    said = list(notices(subtasks, arguments))
    if not any(subtask.blocks.n for subtask in subtasks):
        raise EdgewiseError(" ".join(["There is nothing to score.", *said]))

    summary = header(command, title) | {
        "arguments": {"task": source_of(spec), **asdict(task_options), **arguments},
        "task": {"name": task.name, "listed": any(subtask.size for subtask in task.subtasks)},
        "model": _describe(model, source),
        "graph": asdict(graph),
        "stored_subtasks": len(subtasks),
        "n": sum(subtask.blocks.n for subtask in subtasks),
        "seconds": seconds + sum(subtask.record["seconds"] for subtask in subtasks),
        "notices": [*model_notices(setup, patches), *task.notes, *said],
    }
    given = {"task": task, "tokenizer": tokenizer, "metric": scoring.metric}
    run = Run(summary, None, subtasks, given if isinstance(source, str | Path) else given | {"model": source})
    if verify:
        summary["verification"] = verification(run, setup, verify, analysis is not None, progress)
    if analysis and transfer:
        summary["transfer"] = transfer_matrix(run, fresh, analysis.top, progress)
    summary = summed_up(run, analysis)
    return replace(run, summary=summary, path=publish(summary, folder))


def _check(task: Task, scoring: Scoring, analysis: Analysis | None, verify: int) -> None:
    if type(verify) is not int or verify < 0:
        raise EdgewiseError(f"verify must be a number of edges, not {verify!r}.")
    if verify and scoring.method == "exact":
        raise EdgewiseError("The method exact gives no estimate to verify.")
    if analysis and scoring.edges:
        raise EdgewiseError("Stability compares whole circuits. Patch chosen edges with `circuit`.")
    for subtask in task.subtasks:
        task.blocks_for(subtask, scoring.blocks, scoring.is_own_response)
    if analysis:  # its mistakes should not wait for the scores
        analysis.check({subtask.name: subtask.labels for subtask in task.subtasks})


def _score_all(samples: Sequence[Sample], folder: Folder | None, progress: Progress) -> list[Scored]:
    """Score each subtask, or take it from the folder if the same run got that far."""
    scoring, graph = samples[0].setup.scoring, samples[0].setup.model.transformer.graph
    done = {}
    if folder and not callable(scoring.metric):  # a function may have changed under its name
        done = {i: Scored(*folder.read_subtask(i)) for i in range(len(samples)) if folder.has_subtask(i)}
    left = {i: sample for i, sample in enumerate(samples) if i not in done}
    if done and folder:
        progress.say(f"{folder.path} already holds {len(done)} of the {len(samples)} subtasks.")
    if left and scoring.method == "exact":
        estimate = duration(exact_seconds(list(left.values())))
        progress.say(f"Patching {len(edges_of(scoring, graph)):,} edges exactly will take about {estimate}.")
    # A rough guide to the time: an answer's tokens are run in every step, and most of a prompt's only once.
    work = {i: sum(len(e.clean) + 10 * len(e.answer) for e in s.examples.values()) for i, s in left.items()}
    with progress.bar(f"Scoring {sum(len(s.indices) for s in left.values()):,} examples") as advance:
        for i, sample in left.items():
            done[i] = score(sample, part(advance, work[i] / sum(work.values())))
            if folder:
                folder.write_subtask(i, done[i].blocks, done[i].record)
    return [done[i] for i in range(len(samples))]


def _identity(samples: Sequence[Sample]) -> Json:
    """All that the stored subtasks depend on, beside the settings."""
    model = samples[0].setup.model
    return {
        "task": digest([sample.fingerprint() for sample in samples]),
        "model": model.fingerprint,
        "dtype": model.dtype,
    }


def _describe(model: Model, source: Any) -> Json:
    by_name = isinstance(source, str | Path)
    return {
        "name": model.name,
        "source": (str(Path(source).resolve()) if Path(source).exists() else source) if by_name else None,
        "revision": model.revision,
        "fingerprint": model.fingerprint,
        "device": str(model.transformer.device),
        "dtype": model.dtype,
    }


def _plain(settings: Any) -> Json:
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
