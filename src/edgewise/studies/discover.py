"""`discover`: score the rows as one subtask, find the groups among them, and test those by knockouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgewise.findings.discover import FoundGroups, discovery_findings, discovery_notices
from edgewise.options.commands import DiscoverOptions
from edgewise.options.fields import command
from edgewise.pipeline.plan import Plan, plan_discovery
from edgewise.store.store import Key, open_store
from edgewise.store.summaries import DiscoverySummary, GroupTransfer
from edgewise.studies.results import Result, publish, with_command
from edgewise.workers.pool import ModelWorkers, StoredJobs, sharing_workers

if TYPE_CHECKING:
    from edgewise.pipeline.grouping import Grouping
    from edgewise.workers.scorer import ModelInfo


@command(DiscoverOptions)
def discover(options: DiscoverOptions) -> Result:
    """Find the groups of prompts that `model` solves with one circuit. `summary["groups"]` has each row's group.

    `task` is a file, a DataFrame, or a list of prompts or of mappings, with or without answers and corrupted prompts.
    It may also be a `Task` or a built-in name, whose subtasks are then mixed. The other arguments are those of
    `circuit`, and the flags of `edgewise discover`.
    """
    plan = plan_discovery(options)
    progress = plan.begin(options.out, options.progress)
    # The stages import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.pipeline import distinct_rows, grouping
    from edgewise.pipeline.score import score

    with sharing_workers() as scope:
        workers = ModelWorkers(scope, plan.model, plan.pool, progress)

        # Rows. All are tokenised before any is scored, so that a fault in the last one costs no work.
        rows, drawn, floor, notes = distinct_rows.prepare_rows(plan, workers)

        key = Key(plan.identity(workers.model), rows.growing())
        with open_store(options.out, f"discover {plan.folder_title(workers.model)}", key, progress.say) as store:
            # Scores, starting from whatever the store already holds.
            jobs, folder = StoredJobs(workers, store), store.folder
            (of_floor,) = score([floor], jobs, "Scoring the floor")
            (of_rows,) = score([drawn], jobs)
            scored = grouping.scored_rows(plan, rows, of_rows, of_floor, jobs)

            # Groups, the knockouts that test them, and how well their circuits do each other's work.
            groups = grouping.Grouping(scored, *scored.find_groups(plan.scoring.seed))
            transfer = scored.transfer(groups.groups) if groups.count > 1 else None

            # The rows with their groups, the findings and the report.
            responses = of_rows.record.responses
            rows_file = distinct_rows.write_rows(folder, rows, groups.of_rows, responses) if folder else None
            summary = with_command(_summarise(plan, workers.model, groups, transfer, rows_file, notes), plan.call)
            return Result(summary, publish(summary, folder))


def _summarise(
    plan: Plan,
    model: "ModelInfo",
    groups: "Grouping",
    transfer: GroupTransfer | None,
    rows_file: str | None,
    notes: Sequence[str],
) -> DiscoverySummary:
    rows, sample, seed = groups.scored.distinct, groups.scored.sample, plan.scoring.seed
    found = FoundGroups(
        details=list(groups.details(model.graph)),
        separations=groups.separations,
        held_out_clusters=len(set(sample.clusters[sample.held_out])),
        explanations=groups.explanations(seed),
        transfer=transfer,
        options=groups.scored.options,
        is_classifier=bool(model.record.classifier),
    )
    return DiscoverySummary(
        command=plan.command,
        whole_nodes=plan.scoring.scores_whole_nodes or None,
        title=f"Groups in {plan.task.name}, on {model.record.name}",
        arguments=plan.arguments,
        model=plan.model_record(model),
        graph=model.graph,
        groups=groups.of_rows,
        n=len(groups.groups),
        n_groups=groups.count,
        held_out_units=found.held_out_clusters,
        corruption="given" if rows.are_paired else "blanked",
        details=found.details,
        separations=found.separations if groups.count > 1 else [],
        best_split=next(iter(found.separations), None) if groups.count == 1 else None,
        explanations=found.explanations,
        transfer=transfer,
        map=groups.map(seed),
        extent=rows.extent(),
        rows_file=rows_file,
        findings=list(discovery_findings(found)),
        notices=[*model.notices, *notes, *discovery_notices(groups.row_counts(), found)],
    )
