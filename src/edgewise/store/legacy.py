"""Opening what earlier releases stored. A record becomes today's as it is loaded, with a caveat for what it lacks.

Versions 0.1.0 and 0.2.0 both stored format 1. Its files are read where they lie, and are never gone on with: a command
that would write over such a run moves it aside whole, and starts again.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise.circuits.graph import Indices
from edgewise.engine.pairs import Pair
from edgewise.errors import EdgewiseError
from edgewise.options.groups import TaskOptions, has_direction
from edgewise.records import digest
from edgewise.store.folder import FORMAT, MARKER, Folder, Piece, write_file
from edgewise.store.scores import RunScores, SubtaskResult
from edgewise.store.summaries import RunSummary, ScoringSummary
from edgewise.tasks.registry import BUILT_INS, resolve_task

if TYPE_CHECKING:
    from edgewise.models.tokenizer import Tokenizer

Json = dict[str, Any]

_NO_KNOCKOUTS = (
    "An earlier release made this result, and its verdicts were not tested by knockouts. They go by the likeness of "
    "scores, which can be high where the circuits differ. Repeat the command to test them."
)
_NO_WHOLE_NODES = (
    "An earlier release made this result, and took a node's score to be the sum of its edges', which can cancel. "
    "Repeat the command before you rely on what it says of nodes."
)
_HIDDEN_REPEATS = (
    "This run was stored without its rows' own text, so its shots would hide a repeated row, and one would make these "
    "figures too sure. If the file may repeat rows, repeat the run's command."
)
_CHECKED_PAIRS = 32  # of each subtask


def upgrade_marker(stored: Json) -> Json:
    """Format 1 kept the settings at the top of run.json. Its digests of rows were made otherwise, and are left out."""
    if stored.get("format") != 1 or "extent" not in stored:
        return stored
    left_out = ("format", "extent", "task", "rows of the task")
    fixed = {key: value for key, value in _with_method(stored).items() if key not in left_out}
    subtasks = stored["extent"] if stored.get("command") in ("circuit", "stability") else ()
    return {"format": 1, "fixed": fixed, "started": {f"the subtask {name!r}": (1, None) for name in subtasks}}


def set_aside(folder: Folder, format: int) -> str:
    """Move a run into a folder within its own, where it still opens. Returns a sentence that says so."""
    kept = folder.path / f"format-{format}"
    write_file(kept / MARKER, (folder.path / MARKER).read_bytes())  # the original stays, until the move is complete
    for name in {*folder.contents()} - {kept.name, MARKER}:
        (folder.path / name).rename(kept / name)
    return f"An earlier release stored this run, so it is done again. What was stored is kept in {kept}."


def upgrade_summary(stored: Json) -> Json:
    """The stored keys stay as they are. What a reader must know of them goes into `caveats`, which is never stored."""
    if stored.get("format") == FORMAT:
        return stored
    command, arguments, caveats = stored["command"], stored.get("arguments", {}), {}
    has_verdicts = "verdicts" in stored and "dissociation" not in stored and stored["pairs"]["total"] > 0
    if has_verdicts or (command == "discover" and "margin" not in arguments):
        caveats["verdicts"] = _NO_KNOCKOUTS
    is_scored = command in ("circuit", "stability", "discover", "track") and not arguments.get("edges")
    if is_scored and not stored.get("whole_nodes") and not has_direction(arguments["method"], arguments["metric"]):
        caveats["nodes"] = _NO_WHOLE_NODES
    if command in ("circuit", "stability") and "subtask_blocks" not in stored:
        stored = stored | {"task": stored["task"] | _forced_choices(stored["task"], arguments)}
    return stored | {"caveats": caveats}


def read_scores(folder: Folder, summary: RunSummary) -> RunScores:
    if summary.format == FORMAT:
        return RunScores.read(folder, summary)
    stored_pairs: list[Json] = []

    def upgrade(piece: Piece) -> Piece:
        stored_pairs.extend(piece.record["pairs"][:1])
        return upgrade_subtask(piece, summary)

    run, arguments = RunScores.read(folder, summary, upgrade), summary.arguments
    lacks_row_text = summary.task.listed and any(pair.get("prompts") is None for pair in stored_pairs)
    if lacks_row_text and not arguments.worked and (arguments.shots or arguments.prompting == "few-shot"):
        run = replace(run, summary=summary.model_copy(update={"caveats": summary.caveats | {"rows": _HIDDEN_REPEATS}}))
    return replace(run, knows_rows=not lacks_row_text, faults=dict(_faults(run)))


def upgrade_subtask(piece: Piece, summary: ScoringSummary) -> Piece:
    """A pair had no subtask or block, and only a row had a cluster, which was called its unit.

    Version 0.1.0 stored a row without its cluster and its text, so there it is known by its tokens.
    """
    stored, pairs = piece.record["pairs"], []
    clusters = np.array([pair["index"] if pair.get("unit") is None else pair["unit"] for pair in stored], np.int64)
    for old, cluster, block in zip(stored, clusters.tolist(), _blocks(clusters, piece, summary), strict=True):
        pair, prompts = {key: value for key, value in old.items() if key != "unit"}, old.get("prompts")
        if prompts is None:
            prompt = old["clean"][: len(old["clean"]) - len(old["answer"]) + 1]
            prompts = [digest(prompt)] if summary.task.listed else []
        place = {"subtask": piece.record["name"], "block": block, "cluster": cluster, "is_row": bool(prompts)}
        pairs.append(pair | place | {"prompts": prompts})
    return piece._replace(record=piece.record | {"pairs": pairs})


def _blocks(clusters: Indices, piece: Piece, summary: ScoringSummary) -> list[int]:
    """The number of blocks was not recorded, so it is any that gives the stored ones. −1 means that this is unclear."""
    arguments, ways = summary.arguments, set()
    recorded = (summary.subtask_blocks or {}).get(piece.record["name"])
    for n_blocks in [recorded] if recorded else range(1, arguments.blocks + 1):
        numbers, sizes = np.unique(clusters % n_blocks, return_counts=True)
        is_as_large = np.array_equal(sizes, piece.tensors["counts"] * arguments.samples)
        if is_as_large and np.array_equal(numbers, piece.tensors["numbers"]):
            ways.add(tuple((clusters % n_blocks).tolist()))
    return list(ways.pop()) if len(ways) == 1 else [-1] * len(clusters)


def require_own_tokens(run: RunScores, tokenizer: "Tokenizer", chat: bool) -> None:
    """Refuse to run the model on stored pairs that hold tokens which its tokenizer or chat template never gives."""
    pairs = (pair for result in run.subtasks for pair in result.record.pairs[:_CHECKED_PAIRS])
    faults = (fault for pair in pairs for fault in _token_faults(pair, tokenizer, chat))
    if run.summary.format != FORMAT and (fault := next(faults, None)):
        raise EdgewiseError(
            f"The run's stored prompts {fault}, so figures on them would be wrong. Score the task again, in a new "
            "folder."
        )


def _with_method(settings: Json) -> Json:
    """A recipe recorded no method where it took the default, which was eap-ig."""
    is_unrecorded = "method" not in settings and settings.get("recipe", "dyck") != "dyck"
    return settings | {"method": "eap-ig"} if is_unrecorded else settings


def _forced_choices(task: Json, arguments: Json) -> Json:
    """That replies were forced was recorded only among the arguments."""
    if arguments["task"] in BUILT_INS and not task["listed"] and arguments.get("forced") is not False:
        options = TaskOptions.among(arguments | {"worked": None, "shots": None, "prompting": None})
        prompting = resolve_task(arguments["task"], options, seed=arguments["seed"]).prompting
        return {"forced": list(prompting.choices)} if prompting.forced else {}
    return {"forced": []} if arguments.get("forced") else {}


def _faults(run: RunScores) -> Iterator[tuple[str | None, str]]:
    """A corrupted prompt of another length was padded or cut. In a floor, only a text classifier has such pairs."""

    def was_rewritten(result: SubtaskResult) -> bool:
        return any(pair.was_rewritten for pair in result.record.pairs)

    for result in filter(was_rewritten, run.subtasks):
        fault = f"An earlier version padded or cut corrupted prompts of subtask {result.name!r}"
        yield result.name, f"{fault}, so its scores are of text that nobody wrote. Repeat the run's command."
    if run.floor and was_rewritten(run.floor):
        yield None, "An earlier version padded or cut the texts of a run's floor. Repeat that run's command."


def _token_faults(pair: Pair, tokenizer: "Tokenizer", chat: bool) -> Iterator[str]:
    prompt = pair.prompt_tokens[0]
    head = tokenizer.bare(tokenizer.template.head)[:1] if chat else ()
    has_extra_bos = chat and prompt[0] == tokenizer.inner.bos_token_id and prompt[:1] != head
    if has_extra_bos or prompt[: len(tokenizer.start)] != tokenizer.start:
        yield "start with another token than this model's prompts do"
    if chat:
        text = tokenizer.inner.decode(prompt, clean_up_tokenization_spaces=False)
        tail, unfinished = tokenizer.template.tail, tokenizer.template.generation_tail
        if unfinished != tail and unfinished in text and not (len(tail) > len(unfinished) and tail in text):
            yield "end where the chat template does not put the reply"
        if tail.strip() and (tail + tail in text or tail.rstrip() + tail in text):
            yield "have the chat template twice"
    answers = pair.right + pair.wrong
    if len(answers) > 2 and pair.right and tokenizer.spelling(prompt[-1])[-1].isdecimal():
        text = tokenizer.decode(prompt)
        if len(tokenizer.stem(text, [tokenizer.spelling(token) for token in answers])) < len(tokenizer.prompt(text)):
            yield "end inside a number that this tokenizer does not split there"
