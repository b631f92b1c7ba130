"""What the nodes do: a table of the largest, and what the explorer shows of each."""

from collections.abc import Sequence

from edgewise.findings.nodes import node_sentences, role_sentence
from edgewise.report.figures import MISSING, Control, Row, Table, format_interval, format_number
from edgewise.stats.descriptions import Described, NodeDescription, Place

_MOST_SUBTASKS, _NODES_OF_EACH = 6, 2
_CAPTION = (
    "A node's effect is how far the answer's logit falls against the wrong answer's when the node is patched whole, so "
    "it is above 0 for one that helps. Its direct effect is that of patching it for the output alone. In Python, "
    "`run.describe(node)` gives any node's tables."
)


def by_circuit(described: Sequence[Described], picker: Control | None) -> list[Sequence[Described]]:
    """In the order of the `picker`, which has the whole task first. That shows its subtasks', if it has none itself."""
    groups, names = {each.subtask: [each] for each in described}, picker.texts[1:] if picker else ()
    whole = groups.get(None, described)
    return [whole, *(groups.get(name, []) if len(names) > 1 else whole for name in names)]


def descriptions_table(described: Sequence[Described], picker: Control | None) -> Table:
    circuits, has_subtasks = by_circuit(described, picker), described[0].subtask is not None

    def rows_at(circuit: int) -> list[list[str]]:
        return [
            [
                *[group.subtask or ""] * has_subtasks,
                node.node,
                format_interval(node.effect),
                format_number(node.direct),
                role_sentence(node).removeprefix(f"{node.node} ") or MISSING,
            ]
            for group in circuits[circuit][:_MOST_SUBTASKS]
            for node in group.nodes[: None if len(circuits[circuit]) == 1 else _NODES_OF_EACH]
        ]

    columns = [*["subtask"] * has_subtasks, "node", "effect", "direct effect", "what it does"]
    return Table("What the largest nodes do", _CAPTION, columns, rows_at(0), picker, rows_at)


def explored(described: Sequence[Described], picker: Control | None) -> list[dict[str, Row]]:
    """For each circuit, by the node's name."""
    own = (groups[0].nodes if len(groups) == 1 else [] for groups in by_circuit(described, picker))
    return [{node.node: _explored(node) for node in nodes} for nodes in own]


def _explored(node: NodeDescription) -> Row:
    way = "" if node.is_direct else ", through later nodes"
    lists = {
        f"Promotes{way} (logits)": [(repr(each.token), each.change) for each in node.promotes.tokens],
        f"Suppresses{way} (logits)": [(repr(each.token), each.change) for each in node.suppresses.tokens],
        "Where it acts (estimated part of its effect)": _places(node.places),
        "Attends from there to": _places(node.attention),
    }
    return {"text": node_sentences(node), "lists": [(title, rows) for title, rows in lists.items() if rows]}


def _places(places: Sequence[Place]) -> list[tuple[str, float]]:
    return [(f"{each.name} {each.token!r}" if each.is_fixed else each.name, each.share) for each in places]
