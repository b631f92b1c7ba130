"""`circuit` and `stability`: score every subtask of a task on a model, and sum up."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from edgewise.circuits.blocks import Blocks
from edgewise.errors import EdgewiseError
from edgewise.models.folders import short_name
from edgewise.runs.folder import Out, claimed, require_free
from edgewise.stats.plain import Json
from edgewise.studies.analysis import summed_up
from edgewise.studies.crew import Crew, keeping
from edgewise.studies.faithfulness import fresh_samples, transfer_matrix
from edgewise.studies.inputs import TaskSpec
from edgewise.studies.ledger import Ledger, extent_of, left_out_of
from edgewise.studies.planning import Plan, plan
from edgewise.studies.progress import Progress
from edgewise.studies.records import Scored, notices
from edgewise.studies.results import Run, header, publish
from edgewise.studies.sampling import Sample
from edgewise.studies.setup import Described, Setup
from edgewise.studies.stages import draw_all, resume, score_all
from edgewise.studies.verification import verification
from edgewise.tasks.task import Task


def circuit(
    task: TaskSpec,
    model: Any = None,
    *,
    tokenizer: Any = None,
    out: Out | None = None,
    verify: int = 0,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Score every edge of `model` on `task`. `run.circuit()` of the result is the soft circuit.

    `task` is a `Task`, a built-in name, a file, a DataFrame or an iterable of mappings. `model` is a hub name,
    `name@revision`, a folder, or a Hugging Face model, which is left as it was found. `out` is a folder to save the
    run in. With no `model`, it is SmolLM2-135M, or for `dyck` the checkpoint that comes with edgewise. `verify`
    patches that many top edges, and as many random ones, exactly. `options` are the flags of `edgewise circuit`.
    """
    return _study(plan(task, model, tokenizer, options, verify=verify), out, Progress(progress))


def stability(
    task: TaskSpec,
    model: Any = None,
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
    planned = plan(task, model, tokenizer, options, verify=verify, transfer=transfer, compares=True)
    return _study(planned, out, Progress(progress))


def _study(plan: Plan, out: Out | None, progress: Progress) -> Run:
    require_free(out)
    with keeping() as visit:
        crew = Crew(visit, plan.order, plan.cluster, progress)
        drawn = draw_all(plan, crew)
        if plan.transfer:  # its mistakes should not wait for the scores
            task, sizes = plan.task, plan.sizes
            crew.one(lambda setup, _: len(_fresh(setup, task, sizes)))
        title, identity = (
            f"{plan.task.name} {short_name(crew.model.name_for(plan.order.source))}",
            plan.identity(crew.model),
        )
        with claimed(out, title, identity, extent_of(drawn), partial(left_out_of, drawn)) as folder:
            ledgers = resume(plan, drawn, folder, identity, progress)
            score_all(plan, crew, ledgers, folder, progress)
            run = _run_of(plan, crew.model, ledgers, is_stored=folder is not None)
            run = replace(run, summary=run.summary | _interventions(plan, crew, run, progress))
            summary = summed_up(run, plan.analysis)
            path = publish(summary, folder)
            if folder:
                folder.keep_only("subtasks", {entry["unit"] for entry in summary["stored_subtasks"]})
    return replace(run, summary=summary, path=path)


def _run_of(plan: Plan, model: Described, ledgers: Sequence[Ledger], is_stored: bool) -> Run:
    """The scores, with as much of a summary as needs no statistics."""
    task, order, subtasks = plan.task, plan.order, [ledger.scored() for ledger in ledgers]
    said = list(notices(subtasks, plan.arguments))
    if not any(subtask.blocks.n for subtask in subtasks):
        raise EdgewiseError(" ".join(["There is nothing to score.", *said]))
    entry = model.entry(order.source)
    title = f"{task.name} on {entry['name']}{', with random weights' * order.scoring.random_weights}"
    summary = header(plan.command, title) | {
        "arguments": plan.arguments,
        "task": {"name": task.name, "listed": any(subtask.size for subtask in task.subtasks)},
        "model": entry,
        "graph": asdict(model.graph),
        "stored_subtasks": [ledger.entry() for ledger in ledgers if is_stored],
        "n": sum(subtask.blocks.n for subtask in subtasks),
        "seconds": sum(ledger.drawn.seconds for ledger in ledgers) + sum(s.record["seconds"] for s in subtasks),
        "notices": [*model.notices, *task.notes, *said],
    }
    given = {"task": task, "tokenizer": order.tokenizer, "metric": order.scoring.metric}
    return Run(summary, None, subtasks, given if entry["source"] else given | {"model": order.source})


def _interventions(plan: Plan, crew: Crew, run: Run, progress: Progress) -> Json:
    """`verify` and `transfer`, each of which is one job."""
    analysis, task, sizes, count = plan.analysis, plan.task, plan.sizes, plan.verify
    by_subtask, top = analysis is not None, analysis.top if analysis else 0
    shown = None if crew.is_remote else progress
    if crew.is_remote and (count or plan.transfer):
        run = Run(run.summary, None, list(map(_pooled, run._subtasks)))
    jobs: Json = {}
    if count:
        jobs["verification"] = lambda setup, _: verification(run, setup, count, by_subtask, shown or Progress(False))
    if plan.transfer:
        jobs["transfer"] = lambda setup, _: transfer_matrix(
            run, _fresh(setup, task, sizes), top, shown or Progress(False)
        )
    if crew.is_remote and jobs:
        progress.say(f"Running the {' and the '.join(jobs)}.")
    return dict(crew.run(jobs))


def _fresh(setup: Setup, task: Task, sizes: dict[str, int]) -> dict[str, Sample]:
    return setup.once("fresh", None, lambda: fresh_samples(setup, task, sizes))


def _pooled(subtask: Scored) -> Scored:
    """With one block for all, since a worker is sent it only for its circuit."""
    if not subtask.blocks.n:
        return subtask
    mean: Any = subtask.blocks.mean()[None]  # left in float64, so that the same edges are on top
    return Scored(Blocks(mean, np.array([subtask.blocks.n])), subtask.record)
