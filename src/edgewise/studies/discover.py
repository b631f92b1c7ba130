"""`discover`: score the rows as one subtask, find the groups among them, and test those by knockouts."""

from edgewise.findings.discover import FoundGroups, discovery_findings, discovery_notices
from edgewise.options.commands import DiscoverOptions
from edgewise.options.fields import command
from edgewise.pipeline.plan import Plan, plan_discovery
from edgewise.store.discovery import DiscoverySummary
from edgewise.store.keys import Key, Out
from edgewise.store.store import open_store
from edgewise.studies.results import Result, publish, with_command
from edgewise.terminal import ProgressDisplay
from edgewise.workers.model_workers import ModelWorkers, StoredJobs, sharing_workers


@command(DiscoverOptions)
def discover(options: DiscoverOptions) -> Result:
    """Find the groups of prompts that `model` solves with one circuit. `summary["groups"]` has each row's group.

    `task` is a file, a DataFrame, or a list of prompts or of mappings, with or without answers and corrupted prompts.
    It may also be a `Task` or a built-in name, whose subtasks are then mixed. The other arguments are those of
    `circuit`, and the flags of `edgewise discover`.
    """
    plan = plan_discovery(options)
    return run_discovery(plan, options.out, plan.begin(options.out, options.progress))


def run_discovery(plan: Plan, out: Out | None, progress: ProgressDisplay) -> Result:
    # The stages import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.pipeline import distinct_rows, grouping
    from edgewise.pipeline.score import score

    assert plan.discovery
    seed = plan.scoring.seed
    with sharing_workers() as scope:
        workers = ModelWorkers(scope, plan.model, plan.cluster, progress)
        model = workers.model

        # Rows. All are tokenised before any is scored, so that a fault in the last one costs no work.
        rows, drawn, floor, notes = distinct_rows.prepare_rows(plan, workers)

        key = Key(
            plan.identity(model), {"the number of rows": len(rows.used), "the rows": [row.example for row in rows.used]}
        )
        with open_store(out, f"discover {plan.folder_title(model)}", key, workers.progress.say) as store:
            # Scores, starting from whatever the folder already holds.
            jobs, folder = StoredJobs(workers, store), store.folder
            (of_floor,) = score([floor], jobs, "Scoring the floor")
            (of_rows,) = score([drawn], jobs)
            scored = grouping.scored_rows(plan, rows, of_rows, of_floor, jobs)

            # Groups, the knockouts that test them, and their circuits.
            numbers, tests = scored.find_groups(seed)
            groups = grouping.Grouping(scored, numbers)
            found = FoundGroups(
                details=list(groups.details(model.graph)),
                separations=tests,
                held_out_clusters=len(set(scored.sample.clusters[scored.sample.held_out])),
                explanations=groups.explanations(seed),
                transfer=scored.transfer(numbers) if groups.count > 1 else None,
                options=plan.discovery,
                is_classifier=bool(model.record.classifier),
            )

            # The rows with their groups, and the report.
            summary = DiscoverySummary(
                command=plan.command,
                whole_nodes=plan.scoring.scores_whole_nodes or None,
                title=f"Groups in {plan.task.name}, on {model.record.name}",
                arguments=plan.arguments,
                model=plan.model_record(model),
                graph=model.graph,
                groups=groups.of_rows,
                n=len(numbers),
                n_groups=groups.count,
                held_out_units=found.held_out_clusters,
                corruption="given" if rows.are_paired else "blanked",
                details=found.details,
                separations=tests if groups.count > 1 else [],
                best_split=next(iter(tests), None) if groups.count == 1 else None,
                explanations=found.explanations,
                transfer=found.transfer,
                map=groups.map(seed),
                extent=rows.extent(),
                rows_file=distinct_rows.write_rows(folder, rows, groups.of_rows, of_rows.record.responses)
                if folder
                else None,
                findings=list(discovery_findings(found)),
                notices=[*model.notices, *notes, *discovery_notices(groups.row_counts(of_rows.record.left_out), found)],
            )
            summary = with_command(summary, plan.call)
            path = publish(summary, folder)
    return Result(summary, path)
