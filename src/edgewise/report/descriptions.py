"""What the nodes do: a table of the largest, and what the explorer shows of each."""

from collections.abc import Sequence

from edgewise.findings.nodes import node_sentences, role_sentence
from edgewise.report.figures import MISSING, Control, Row, Table, format_interval, format_number
from edgewise.stats.descriptions import Described, NodeDescription, Place

_CAPTION = (
    "A node's effect is how far the answer's logit falls against the wrong answer's when the node is patched whole, so "
    "it is above 0 for one that helps. Its direct effect is that of patching it for the output alone. In Python, "
    "`run.describe(node)` gives any node's tables."
)


def by_circuit(described: Sequence[Described], picker: Control | None) -> list[list[NodeDescription]]:
    """In the order of the `picker`, which has the whole task first. A task's only subtask is the whole task."""
    nodes, names = {each.subtask: each.nodes for each in described}, picker.texts[1:] if picker else ()
    return [nodes.get(name, []) for name in (None, *(names if len(names) != 1 else [None]))]


def descriptions_table(described: Sequence[Described], picker: Control | None) -> Table:
    circuits = by_circuit(described, picker)

    def rows_at(circuit: int) -> list[list[str]]:
        return [
            [
                node.node,
                format_interval(node.effect),
                format_number(node.direct),
                role_sentence(node).removeprefix(f"{node.node} ") or MISSING,
            ]
            for node in circuits[circuit]
        ]

    columns = ["node", "effect", "direct effect", "what it does"]
    return Table("What the largest nodes do", _CAPTION, columns, rows_at(0), picker, rows_at)


def explored(described: Sequence[Described], picker: Control | None) -> list[dict[str, Row]]:
    """For each circuit, by the node's name."""
    return [{node.node: _explored(node) for node in nodes} for nodes in by_circuit(described, picker)]


def _explored(node: NodeDescription) -> Row:
    way = "" if node.is_direct else ", through later nodes"
    lists = {
        f"Promotes{way} (logits)": [(repr(each.token), each.change) for each in node.promotes.tokens],
        f"Suppresses{way} (logits)": [(repr(each.token), each.change) for each in node.suppresses.tokens],
        "Where it acts (estimated share)": _places(node.places),
        "Attends from there to": _places(node.attention),
    }
    return {"text": node_sentences(node), "lists": [(title, rows) for title, rows in lists.items() if rows]}


def _places(places: Sequence[Place]) -> list[tuple[str, float]]:
    return [(f"{each.name} {each.token!r}" if each.is_fixed else each.name, each.share) for each in places]
