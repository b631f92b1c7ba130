"""What `discover` found, in plain sentences, with the answer first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from edgewise.findings.stability import dissociation_text, knockout_text
from edgewise.options.commands import DiscoveryOptions
from edgewise.stats.groups import FEWEST_CLUSTERS, Explanation, Separation
from edgewise.stats.verdicts import clearest
from edgewise.store.summaries import Group, GroupTransfer
from edgewise.text import and_list, beside, counted, listed

_EXPLAINS, _MOST_DESCRIBED = 0.8, 6
_WORKS = 0.5  # the least faithfulness at which a circuit counts as doing a group's work
_WHY_LEFT_OUT = {
    "identical": "the clean and the corrupted prompt are the same tokens",
    "unequal": "the two prompts differ in length",
    "undecided": "no token tells the two answers apart",
}


@dataclass(frozen=True, kw_only=True)
class FoundGroups:
    details: list[Group]
    separations: list[Separation]
    """With one group, that of its best cut in two, if one was tried."""
    held_out_clusters: int
    explanations: list[Explanation]
    transfer: GroupTransfer | None
    options: DiscoveryOptions
    is_classifier: bool


@dataclass(frozen=True, kw_only=True)
class RowCounts:
    """What became of the rows on their way to the groups."""

    given: int
    used: int
    distinct: int
    uncorrupted: Sequence[str]
    """The places of those that have no corrupted prompt."""
    are_inputs: bool
    """Whether they are images or tensors."""
    unanswered: int
    unknown_labels: Sequence[str]
    left_out: Mapping[str, int]
    are_chained: bool
    has_cut_chain: bool
    groups_with_one_answer: Sequence[int]


def discovery_findings(found: FoundGroups) -> Iterator[str]:
    if len(found.details) == 1:
        yield from _one_group(found)
    else:
        yield from _several_groups(found)
        descriptions = list(map(_description, found.details[:_MOST_DESCRIBED]))
        yield from descriptions if len(descriptions) == 2 else beside("Groups", *descriptions)
        yield from _explanations(found)
        yield from beside("transfer", *group_transfer_findings(found.transfer))


def _one_group(found: FoundGroups) -> Iterator[str]:
    examples, split = f"{found.details[0].n:,} examples", next(iter(found.separations), None)
    if found.options.groups or split is None:
        yield f"All {examples} are in one group."
    elif found.held_out_clusters < 2 * FEWEST_CLUSTERS:
        yield f"The {examples} stay in one group, because they are too few to show two."
        yield "Knockouts are tested on the held-out half alone. Give about 30 independent examples for each group."
    else:
        yield f"The {examples} form one group: no way of splitting them held up on held-out examples."
        yield f"The best split in two fails, because {_why_not_distinct(split, found)}."
        yield "A group of fewer than about 20 examples could have been missed. `--groups K` splits them regardless."
    if found.details[0].accuracy is not None:
        yield f"The model's accuracy is {_accuracy(found.details[0])}."


def _accuracy(group: Group) -> str:
    text = f"{group.accuracy:.0%}"
    if group.graded not in (None, group.n):
        text += f" on the {group.graded:,} of {group.n:,} examples that could be graded"
    if group.forced_accuracy is not None:
        text += f", and the answer beats the wrong answer in {group.forced_accuracy:.0%} of those that have one"
    return text


def _why_not_distinct(pair: Separation, found: FoundGroups) -> str:
    figure, margin, alpha = pair.dissociation, found.options.margin, found.options.alpha
    if figure.low is None:
        return "too few held-out examples are left to test them by knockouts"
    if alpha and (pair.shared.high or 0) >= alpha:
        return f"the likeness of their scores could be as high as {pair.shared.high:.2f}, and α is {alpha:g}"
    return f"knockouts do not surely tell them apart: {dissociation_text(figure)}, against a margin of {margin:g}"


def _several_groups(found: FoundGroups) -> Iterator[str]:
    sizes, pairs = [f"{group.n:,}" for group in found.details], found.separations
    of_sizes = f"of {and_list(sizes)}" if len(sizes) <= _MOST_DESCRIBED else f"of {sizes[-1]} to {sizes[0]}"
    groups = f"{len(found.details)} groups, {of_sizes} examples"
    if alike := [pair for pair in pairs if not pair.distinct]:
        held = (
            f"only {len(pairs) - len(alike)} of their {len(pairs)} pairs differ"
            if len(alike) < len(pairs)
            else "no two differ"
        )
        yield f"The examples were split as asked into {groups}, but on held-out examples {held} enough to count."
        closest = min(alike, key=lambda pair: pair.dissociation.value or 0)
        why = _why_not_distinct(closest, found)
        yield f"Groups {closest.groups[0]} and {closest.groups[1]} are not distinct: {why}."
        return
    inputs = "inputs" if found.is_classifier else "prompts"
    tests = [pair.knockouts for pair in pairs if pair.knockouts]
    proof = knockout_text(clearest(tests), found.options.margin)
    yield f"The model uses different circuits for these {inputs}. They fall into {groups}. {proof}"
    least = min(tests, key=lambda test: test.dissociation.value or 0)
    which = "the two" if len(tests) == 1 else f"even the closest two, {and_list(least.names)},"
    yield (
        f"On held-out examples, which played no part in choosing the edges, knockouts tell {which} apart: "
        f"{dissociation_text(least.dissociation)}."
    )


def _description(group: Group) -> str:
    prompt = group.typical[0] if len(group.typical[0]) <= 80 else "…" + group.typical[0][-80:]
    accuracy = "" if group.accuracy is None else f" Its accuracy is {_accuracy(group)}."
    nodes = [each.node for each in group.nodes[:3]]
    leaning = f" It leans on {and_list(nodes)} more than the others do." if nodes else ""
    examples = f"{group.n:,} images" if group.images else f"prompts such as {prompt!r}"
    return f"Group {group.number} has {examples}.{accuracy}{leaning}"


def _explanations(found: FoundGroups) -> Iterator[str]:
    known = [each for each in found.explanations if each.explained is not None]
    known.sort(key=lambda each: -(each.explained or 0))
    named = [f"{f'the column {e.name!r}' if e.is_column else e.name} ({e.explained:.0%})" for e in known]
    strong = [name for name, each in zip(named, known, strict=True) if (each.explained or 0) >= _EXPLAINS]
    if strong:
        yield f"The grouping can also be told without the model. It is explained by {and_list(strong[:4])}."
    elif len(named) == 1:
        yield f"The grouping is not explained by {named[0]}."
    elif named:
        tried = [each.name for each in known if not each.is_column] + ["any column"] * any(e.is_column for e in known)
        yield f"The grouping is not explained by {' or '.join(tried)}. The nearest is {named[0]}."


def group_transfer_findings(transfer: GroupTransfer | None) -> Iterator[str]:
    rows = transfer.faithfulness if transfer else []
    known = [(a, b, value) for a, row in enumerate(rows, 1) for b, value in enumerate(row, 1) if value is not None]
    own, others = {a: value for a, b, value in known if a == b}, [each for each in known if each[0] != each[1]]
    if not own or not others:
        return
    yield (
        f"On held-out examples, a group's circuit has a mean faithfulness of {fmean(own.values()):z.2f} on that group "
        f"and {fmean(value for _, _, value in others):z.2f} on the others."
    )
    if fmean(own.values()) < 0.25:
        yield "These circuits do too little of their own work to say much about transfer. Raise `--top`."
        return
    if failed := [f"group {group} ({value:z.2f})" for group, value in own.items() if value < _WORKS]:
        yield (
            f"The circuit found for {and_list(failed)} does too little of that group's own work to say much about "
            "transfer. Raise `--top`. The groups do not rest on these circuits."
        )
    working = [(a, b, value) for a, b, value in others if min(value, own.get(b, 0)) >= _WORKS]
    if works := [f"{a}'s on {b}" for a, b, value in working if value >= 0.9 * own[b]]:
        yield f"Some work on another group nearly as well as that group's own, or better: {listed(works)}."


def discovery_notices(rows: RowCounts, found: FoundGroups) -> Iterator[str]:
    if rows.used < rows.given:
        yield f"Only the first {rows.used:,} of {rows.given:,} rows are used. If they are sorted, shuffle them."
    if repeats := rows.used - rows.distinct:
        yield f"{counted(repeats, 'row repeats', 'rows repeat')} an earlier one. Repeats count once, in one group."
    if lacking := rows.uncorrupted:
        which = f"{lacking[0]} has no corrupted prompt, so none is used" if len(lacking) < rows.used else ""
        how = (
            "input is set against zeros" if rows.are_inputs else "prompt is set against itself with its tokens blanked"
        )
        yield f"{which or 'There are no corrupted prompts'}. Each {how}."
    if unanswered := rows.unanswered:
        yield f"For {counted(unanswered, 'row', 'rows')} with no answer, the model's own is scored, and is not graded."
    if unknown := rows.unknown_labels:
        yield f"{counted(len(unknown), 'row is', 'rows are')} not graded, since the model has no class {unknown[0]!r}."
    for reason, count in rows.left_out.items():
        yield f"{counted(count, 'example has', 'examples have')} no group, because {_WHY_LEFT_OUT[reason]}."
    if rows.are_chained:
        yield (
            "Many rows are each other's corrupted prompts, which leaves fewer independent examples to test the groups "
            "on. For more power, give each row prompts of its own."
        )
    elif rows.has_cut_chain:
        yield "A corrupted prompt that many rows have is taken as part of the design, and so is in both halves."
    for number in rows.groups_with_one_answer if rows.uncorrupted else ():
        yield f"Group {number} has only one answer, so `stability` needs corrupted prompts for its rows."
    if len(found.details) < (found.options.groups or 0):
        yield f"The examples have too few distinct circuits to fill {found.options.groups} groups."
