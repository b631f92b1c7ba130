"""The stages of `patch`: its pairs, and their patched runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from edgewise.engine.pairs import Pair
from edgewise.engine.positions import is_shifted, share_positions
from edgewise.errors import EdgewiseError
from edgewise.findings.circuit import pair_notices, patching_findings
from edgewise.methods.activations import patch_activations
from edgewise.methods.experiment import Experiment
from edgewise.pipeline.examples import SubtaskExamples, check_token_ids, draw_examples, examples_with_ids
from edgewise.pipeline.pairs import make_pairs
from edgewise.pipeline.plan import Plan
from edgewise.pipeline.positions import Named, has_spans, name_tokens
from edgewise.pipeline.preview import describe_first_pair, stretches_of
from edgewise.progress import ProgressCallback, ProgressDisplay
from edgewise.stats.estimates import Floats, PatchingResult
from edgewise.store.folder import Piece
from edgewise.store.store import Key, Store, Work
from edgewise.store.summaries import PatchSummary
from edgewise.text import counted
from edgewise.workers.scorer import ModelInfo, Scorer, describe_model, load_scorer


@dataclass(frozen=True, eq=False)
class PairsToPatch:
    """One subtask's pairs, and the model that is loaded to patch them."""

    scorer: Scorer
    model: ModelInfo
    drawn: SubtaskExamples
    pairs: list[Pair]
    spans: Named | None
    notices: list[str]

    def key(self, plan: Plan) -> Key:
        settings = {
            name: value for name, value in plan.scoring.to_json().items() if name in plan.arguments.keys() - {"n"}
        }
        fixed = {"command": "patch", "model": self.model.checksum, "dtype": self.model.record.dtype, **settings}
        return Key(fixed, {f"n for {self.drawn.name!r}": len(self.drawn.to_score), "the pairs": self.pairs})


def pairs_to_patch(plan: Plan, progress: ProgressDisplay) -> PairsToPatch:
    scorer, task, (subtask,) = load_scorer(plan.model), plan.task, plan.sizes
    model = describe_model(True, scorer).named_as_in(plan.model)
    (chosen,) = (each for each in task.subtasks if each.name == subtask)
    drawn = draw_examples(scorer, task, chosen, range(plan.sizes[subtask]))
    plan = plan.with_notes(check_token_ids(scorer, examples_with_ids([drawn])), progress)
    pairs, notices = _usable_pairs(plan, scorer, drawn)
    spans = _named_spans(scorer, drawn, pairs, notices)
    if plan.is_table:
        progress.say(
            describe_first_pair(
                subtask, pairs[0].index, list(stretches_of(pairs[0], drawn.examples[pairs[0].index], scorer))
            )
        )
    return PairsToPatch(scorer, model, drawn, pairs, spans, notices)


def patch_pairs(plan: Plan, made: PairsToPatch, store: Store, progress: ProgressDisplay) -> PatchSummary:
    scorer, pairs = made.scorer, made.pairs

    def stored(inputs: object, compute: Callable[[], Floats]) -> Floats:
        work = Work(inputs, lambda: Piece({"values": compute()}, {}))
        return store.map("patched", [work])[0].tensors["values"]

    def run(experiment: Experiment, step: ProgressCallback) -> PatchingResult:
        tokenizer = scorer.model.tokenizer
        return patch_activations(experiment, tokenizer, step, not share_positions(pairs), stored, made.spans)

    with progress.bar(f"Patching {len(pairs):,} pairs") as on_progress:
        patching = scorer.measure(pairs, run, on_progress)
    return PatchSummary(
        command="patch",
        title=f"Activation patching of {plan.task.name} on {scorer.model.name}",
        arguments=plan.arguments,
        model=made.model.record,
        subtask_names=[each.name for each in plan.task.subtasks],
        patching=patching,
        findings=list(patching_findings(patching)),
        notices=[*made.model.notices, *made.notices],
    )


def _named_spans(scorer: Scorer, drawn: SubtaskExamples, pairs: Sequence[Pair], notices: list[str]) -> Named | None:
    """Patching needs no spans, so any that cannot be read give a notice rather than an error."""
    try:
        return name_tokens(scorer, drawn, pairs, use_spans=True) if has_spans([drawn]) else None
    except EdgewiseError as error:
        notices.append(f"The spans are not used. {error}")
        return None


def _usable_pairs(plan: Plan, scorer: Scorer, drawn: SubtaskExamples) -> tuple[list[Pair], list[str]]:
    """The pairs to patch, and the notices on them."""
    pairs, left_out = make_pairs(scorer, drawn)
    resized, merged = sum(pair.resized for pair in pairs), sum(pair.merged for pair in pairs)
    notices = [*plan.task.notes, *pair_notices(len(drawn.to_score), left_out, resized, merged)]
    notices += _alignment_notices(pairs)
    if not pairs:
        nothing = f"No example of {drawn.name!r} gives two different prompts and answers to patch between."
        raise EdgewiseError(" ".join([nothing, *notices]))
    return pairs, notices


def _alignment_notices(pairs: Sequence[Pair]) -> Iterator[str]:
    if spare := sum(len(set(pair.counterparts)) < len(pair.clean) for pair in pairs):
        yield (
            f"In {spare:,} of {counted(len(pairs), 'pair')}, the corrupted prompt has no place for some of the clean "
            "one's tokens. Those are not patched, and their effect shows at the later tokens that read them."
        )
    if shifted := sum(map(is_shifted, pairs)):
        yield (
            f"In {shifted:,} of {counted(len(pairs), 'pair')}, text that both prompts have stands at other "
            "positions in one than in the other, and prompts of one length line up by position. A patch there "
            "gives one word's activation to another, and counts as part of the swap. Replace each span with one of "
            "equally many tokens."
        )
    if pairs and not share_positions(pairs):
        yield (
            "The examples differ in structure, so a position does not play the same role in them all. The stream is "
            "patched a part of the prompt at a time instead. To see single positions, give a subtask of one template, "
            "with equally many tokens in each slot."
        )
