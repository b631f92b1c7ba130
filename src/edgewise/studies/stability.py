"""`circuit` and `stability`, which are both `run_study`, and `analyze`, which repeats its last stage."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edgewise.errors import EdgewiseError
from edgewise.options.commands import AnalyzeOptions, CircuitOptions, StabilityOptions
from edgewise.options.fields import command
from edgewise.options.groups import SIMILARITIES, AnalysisOptions
from edgewise.pipeline.plan import Plan, plan_study
from edgewise.pipeline.summary import describe_run, summarise_run
from edgewise.progress import ProgressDisplay
from edgewise.store.folder import locked
from edgewise.store.scores import RunScores
from edgewise.store.store import Key, Out, open_store
from edgewise.store.summaries import Interventions, StabilitySummary
from edgewise.studies.results import Result, Run, as_run, publish, with_command, with_later_command
from edgewise.workers.pool import ModelWorkers, StoredJobs, sharing_workers

if TYPE_CHECKING:
    from edgewise.pipeline.examples import SubtaskExamples
    from edgewise.pipeline.redraw import FreshExamples

_EARLIER_SUMMARY = "earlier-summary.json"


@command(CircuitOptions)
def circuit(options: CircuitOptions) -> Run:
    """Score every edge of `model` on `task`. `run.circuit()` of the result is the soft circuit.

    `task` is a `Task`, a built-in name, a file, a DataFrame or an iterable of mappings. `model` is a hub name,
    `name@revision`, a folder, or a Hugging Face model, which is left as it was found. `out` is a folder to save the
    run in. With no `model`, it is SmolLM2-135M, or for `dyck` the checkpoint that comes with edgewise. `verify`
    patches that many top edges, and as many random ones, exactly. `positions` also splits the scores by token position,
    for `run.position_scores()`. The other options are the flags of `edgewise circuit`.
    """
    return run_study(plan_study(options), options.out, options.progress)


@command(StabilityOptions)
def stability(options: StabilityOptions) -> Run:
    """Say which subtasks the model solves with the same circuit, and prove it by knocking out edges.

    The arguments are those of `circuit`, and the flags of `edgewise stability`. Without `knockouts` there is
    no verdict, only the likeness of the scores. `transfer` also runs each subtask's hard circuit on fresh examples of
    every subtask.
    """
    return run_study(plan_study(options), options.out, options.progress)


def run_study(plan: Plan, out: Out | None, show_progress: bool) -> Run:
    progress = plan.begin(out, show_progress)
    # The stages import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.pipeline import descriptions, exact, faithfulness, knockouts, neurons, positions, preview
    from edgewise.pipeline.score import score

    with sharing_workers() as scope:
        workers = ModelWorkers(scope, plan.model, plan.pool, progress)

        # Examples. All are drawn and tokenised before any is scored, so that a fault in the last one costs no work.
        plan, drawn, floor, fresh = draw_study(plan, workers, progress)
        if plan.is_table:
            progress.say(preview.first_pair(drawn, workers))

        key = Key(plan.identity(workers.model), {name: x for each in drawn for name, x in each.growing().items()})
        with open_store(out, plan.folder_title(workers.model), key, progress.say, plan.scoring.is_reusable) as store:
            # Scores, starting from whatever the store already holds.
            jobs = StoredJobs(workers, store)
            results = score(drawn, jobs)
            scored = describe_run(
                plan, workers.model, drawn, results, positions.span_notices(drawn) if plan.positions else ()
            )
            of_floor = score([floor], jobs, f"Scoring {floor.name}, for the floor")[0] if floor else None
            run = RunScores(scored, results, of_floor)

            # The interventions that test the scores.
            tests = knockouts.dissociate_subtasks(run, plan, jobs) if plan.knockouts else None
            run, refined = exact.refine(run, plan, jobs) if plan.scoring.refine else (run, None)
            run, by_position = positions.score_by_position(run, plan, drawn, jobs) if plan.positions else (run, None)
            found = Interventions(
                knockouts=tests,
                refined_edges=refined,
                positions=by_position,
                neurons=neurons.summarise_neurons(run, plan, jobs) if plan.scoring.neurons else None,
                verification=exact.verify(run, plan, jobs) if plan.verify else None,
                transfer=faithfulness.measure_transfer(run, plan, fresh, jobs) if fresh else None,
                examples=preview.example_pairs(run, jobs),
                descriptions=descriptions.describe_circuits(run, plan, drawn, tests or (), jobs),
            )

            # The statistics, the findings and the report.
            summary = with_command(summarise_run(run, found, plan.analysis), plan.call)
            return Run(summary, publish(summary, store.folder), replace(run, summary=summary), plan.python_objects())


def draw_study(
    plan: Plan, workers: ModelWorkers, progress: ProgressDisplay
) -> "tuple[Plan, list[SubtaskExamples], SubtaskExamples | None, FreshExamples | None]":
    """The plan with what the model adds to its notes; the subtasks' examples, the floor's, and those for `transfer`.

    It refuses whatever a later stage would, and a dry run makes the same checks by calling it.
    """
    from edgewise.pipeline import examples, neurons, pairs, positions, redraw

    drawn = examples.draw_all(plan, workers)
    if with_ids := examples.examples_with_ids(drawn):
        plan = plan.with_notes(workers.call(examples.check_token_ids, with_ids, not plan.is_early_checkpoint), progress)
    if plan.positions:
        workers.call(positions.check_spans, drawn)
    if plan.scoring.neurons:
        workers.call(neurons.check_neurons)
    n_examples = sum(len(each.to_score) for each in drawn)
    floor = workers.call(pairs.draw_floor, plan.ordinary_text, None, n_examples) if plan.scoring.has_floor else None
    return plan, drawn, floor, workers.call(redraw.draw_fresh, plan.task, plan.sizes) if plan.transfer else None


@command(AnalyzeOptions)
def analyze(options: AnalyzeOptions) -> Run:
    """Redo a run's statistics with other options, the flags of `edgewise analyze`; the rest stay as they were.

    With `save`, its summary.json and report.html are replaced. Its scores never are.
    """
    run = options.run
    if not options.save:
        run = as_run(run)
        return _analysed(run, run, options)
    if (path := run.path if isinstance(run, Result) else run) is None:
        raise EdgewiseError("This run has no folder to be saved in. Give the study an `out`.")
    with locked(path) as folder:
        stored = as_run(path)  # the folder may have gained examples or a curve since the caller's run was made
        analysed = _analysed(stored, run if isinstance(run, Run) else stored, options)
        if "verdicts" in stored._record.caveats:  # today's rules cannot give them again
            folder.write(_EARLIER_SUMMARY, folder.summary())
        publish(analysed._record, folder)
        return analysed


def _analysed(run: Run, earlier: Run, options: AnalyzeOptions) -> Run:
    """Options that are not given are those of the `earlier` run."""
    before: dict[str, Any] = {"seed": run._record.arguments.seed}
    if isinstance(earlier._record, StabilitySummary):
        before = dict(earlier._record.analysis)
        if "similarity" not in options.given and before["similarity"] not in SIMILARITIES:
            raise EdgewiseError(f"The run was analysed with the {before['similarity']}. Give a `similarity`.")
    run._scores.require_every_edge()
    analysis = AnalysisOptions(**before | {name: value for name, value in options.analysis if name in options.given})
    analysis.check({result.name: result.record.labels for result in run._scores.subtasks})
    # The earlier run may have been analysed again in memory, which the stored commands know nothing of.
    stored = dict(getattr(run._record, "analysis", None) or AnalysisOptions(seed=run._record.arguments.seed))
    unsaved = {name: value for name, value in before.items() if value != stored[name] and name not in options.given}
    summary = summarise_run(run._scores, run._record, analysis)
    summary = with_later_command(summary, run._record.commands, options, **unsaved)
    return Run(summary, run.path, replace(run._scores, summary=summary), earlier._python_objects)
