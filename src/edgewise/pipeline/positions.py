"""`--positions`: scoring each pair again, with a score for each position. It can be added to a finished run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from edgewise.circuits.soft import PositionSums
from edgewise.engine.pairs import Pair
from edgewise.engine.positions import TokenNames, by_spans, from_the_end, in_order
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import score_positions
from edgewise.pipeline.examples import SubtaskExamples
from edgewise.pipeline.pieces import tokens_per_piece
from edgewise.pipeline.plan import Plan
from edgewise.progress import ProgressCallback
from edgewise.stats.top_edges import position_statistics
from edgewise.store.folder import Piece
from edgewise.store.scores import RunScores, position_sums
from edgewise.store.store import Work
from edgewise.store.summaries import Positions
from edgewise.workers.pool import StoredJobs
from edgewise.workers.scorer import Scorer

Named = Mapping[Pair, TokenNames]
_SHOWN_PROMPTS, _SHOWN_CHARACTERS = 2, 60


def check_spans(scorer: Scorer, drawn: Sequence[SubtaskExamples]) -> None:
    """Spans that do not fit the model's tokens are refused before anything is scored."""
    names = [name_tokens(scorer, each, each.known_pairs(), has_spans(drawn)) for each in drawn]
    in_order((pair, own, pair.start) for named in names for pair, own in named.items())


def has_spans(drawn: Sequence[SubtaskExamples]) -> bool:
    return any(example.spans for each in drawn for example in each.examples.values())


def name_tokens(scorer: Scorer, drawn: SubtaskExamples, pairs: Sequence[Pair], use_spans: bool) -> Named:
    if not use_spans:
        return {pair: from_the_end(pair) for pair in pairs}
    return {pair: by_spans(pair, drawn.examples[pair.index], scorer.model.tokenizer) for pair in pairs}


def score_by_position(
    run: RunScores, plan: Plan, drawn: Sequence[SubtaskExamples], jobs: StoredJobs
) -> tuple[RunScores, Positions]:
    examples, use_spans = {each.name: each for each in drawn}, has_spans(drawn)
    pairs = {result.name: result.record.pairs for result in run.scored()}
    named = {name: jobs.workers.call(name_tokens, examples[name], own, use_spans) for name, own in pairs.items()}
    pieces = _score_pieces(pairs, named, plan, jobs)

    is_cached = plan.scoring.ablation == "corrupted"
    scored = [(pair, own, pair.start if is_cached else 0) for each in named.values() for pair, own in each.items()]
    names = in_order(scored)
    sums = {name: position_sums(own, names) for name, own in pieces.items()}
    present = {name: [at for piece in own for at in piece.record["names"]] for name, own in pieces.items()}
    firsts = {name: next(iter(own.items())) for name, own in list(named.items())[:_SHOWN_PROMPTS]}
    record = Positions(
        **dict(position_statistics(sums, present, run.weights(), run.graph)),
        tokens=jobs.workers.call(_usual_tokens, names, _token_counts(scored)),
        by_spans=use_spans,
        prompts={name: jobs.workers.call(_stretches, *first, names, use_spans) for name, first in firsts.items()},
        units={name: [piece.reference for piece in own if piece.reference] for name, own in pieces.items()}
        if jobs.store.folder
        else {},
    )
    return replace(run, positions=sums), record


def _score_pieces(
    pairs: Mapping[str, Sequence[Pair]], named: Mapping[str, Named], plan: Plan, jobs: StoredJobs
) -> dict[str, list[Piece]]:
    work = defaultdict(list)
    for subtask, own in pairs.items():
        whole = own if plan.scoring.ablation == "mean" else None  # the pairs whose mean ablates an edge
        for some, cost in _cut_pairs(own, plan, jobs):
            names = {pair: named[subtask][pair] for pair in some}
            inputs = [some, list(map(names.get, some)), whole]
            work[subtask].append(Work(inputs, partial(_score, some, names, whole), cost))
    return jobs.map_each("Scoring by position", "positions", work)


def _cut_pairs(pairs: Sequence[Pair], plan: Plan, jobs: StoredJobs) -> Iterator[tuple[Sequence[Pair], float]]:
    """Each piece is filled before the next begins, so a run that grows keeps all its pieces but the last."""
    passes, first, cost = plan.scoring.passes(jobs.workers.model.graph), 0, 0.0
    for stop, pair in enumerate(pairs, 1):
        cost += pair.start + passes * (len(pair.clean) - pair.start)
        if stop == len(pairs) or cost >= tokens_per_piece(jobs.workers.model, 0):
            yield pairs[first:stop], cost
            first, cost = stop, 0.0


def _score(
    pairs: Sequence[Pair],
    names: Named,
    whole: Sequence[Pair] | None,
    scorer: Scorer,
    on_progress: ProgressCallback,
) -> Piece:
    def score(experiment: Experiment, on_progress: ProgressCallback) -> PositionSums:
        return score_positions(experiment, scorer.options, names, on_progress)

    mean = whole and scorer.cached("mean", whole[0].subtask, lambda: scorer.measure(whole, lambda e, _: e.constant))
    sums = scorer.measure(pairs, score, on_progress, mean or None)
    return Piece({"edges": sums.edges, "nodes": sums.nodes, "counts": sums.counts}, {"names": list(sums.names)})


def _token_counts(scored: Sequence[tuple[Pair, TokenNames, int]]) -> dict[str, Counter[int]]:
    counts = defaultdict[str, Counter[int]](Counter)
    for pair, names, first in scored:
        for name, token in zip(names[first:], pair.clean[first:], strict=True):
            counts[name][token] += 1
    return counts


def _usual_tokens(scorer: Scorer, names: Sequence[str], counts: Mapping[str, Counter[int]]) -> list[str | None]:
    """Each position's token, if most of its tokens are the same one, and that is more than a part of a character."""
    commonest = [(*counts[name].most_common(1)[0], counts[name].total()) for name in names]
    texts = [scorer.model.tokenizer.inner.decode(token) if 2 * n > total else None for token, n, total in commonest]
    return [None if text and "\N{REPLACEMENT CHARACTER}" in text else text for text in texts]


def _stretches(
    scorer: Scorer, pair: Pair, names: TokenNames, scored: Sequence[str], use_spans: bool
) -> list[tuple[str, str | None]]:
    """A long stretch loses its start."""

    def shown(name: str) -> str | None:
        return name if name in scored or (use_spans and not name.startswith(("before ", "after "))) else None

    stretches, start = [], 0
    for name, run in groupby(map(shown, names)):
        stop = start + len(list(run))
        text, start = scorer.model.tokenizer.decode(pair.clean[start:stop], after=pair.clean[:start]), stop
        stretches.append(("…" * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:], name))
    return stretches


def span_notices(drawn: Sequence[SubtaskExamples]) -> Iterator[str]:
    use_spans = has_spans(drawn)
    examples = [each.examples[index] for each in drawn for index in each.to_score]
    if use_spans and (lacking := sum(not example.spans for example in examples)):
        yield f"{lacking:,} of {len(examples):,} examples have no spans, so most of their tokens are 'other tokens'."
    lengths = {pair.prompt_length - pair.start for each in drawn for pair in each.known_pairs()}
    if not use_spans and len(lengths) > 1:
        yield (
            "The prompts differ in structure and have no named spans, so positions are counted from the end, and "
            "may mix tokens that play different roles. A column of spans lines them up."
        )
