"""`patch`: activation patching of one subtask."""

from edgewise.options.commands import PatchOptions
from edgewise.options.fields import command
from edgewise.pipeline.plan import plan_patch
from edgewise.store.store import open_store
from edgewise.studies.results import Result, publish, with_command


@command(PatchOptions)
def patch(options: PatchOptions) -> Result:
    """Patch clean activations into the corrupted run: the stream by layer and position, and each head.

    Prompts are alike only within a subtask, so one is patched: `subtask`, or else the first. For `dyck` that is the
    post's swapped brackets, and `model` is by default the checkpoint that comes with edgewise. The options are the
    flags of `edgewise patch`.
    """
    plan = plan_patch(options)
    progress = plan.begin(options.out, options.progress)
    # The stages import PyTorch, which takes seconds, so any mistake in the plan has been reported by now.
    from edgewise.pipeline.patching import pairs_to_patch, patch_pairs

    made = pairs_to_patch(plan, progress)
    title, is_reusable = f"patch {plan.folder_title(made.model)}", plan.scoring.is_reusable
    with open_store(options.out, title, made.key(plan), progress.say, is_reusable) as store:
        summary = with_command(patch_pairs(plan, made, store, progress), options)
        return Result(summary, publish(summary, store.folder))
