"""What `evaluate` and `prune` give back: the dict that the command prints, whose figures are attributes as well."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from edgewise.circuits.hard import HardCircuit
from edgewise.circuits.soft import SoftCircuit
from edgewise.studies.results import frame
from edgewise.text import counted

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


class _Key(Generic[T]):
    """An attribute that reads the key of its own name. It is None where a result lacks that key."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: Mapping[str, Any] | None, owner: type) -> T:
        found: Any = self if result is None else result.get(self._name)
        return found


class Evaluated(dict[str, Any]):
    """How faithful one circuit is, or the whole curve. By key, it is what `edgewise evaluate` prints.

    A figure that does not apply is None, as `cpr` is for one circuit and `faithfulness` for a curve.
    """

    metric_name = _Key[str]()
    n = _Key[int]()
    fresh = _Key[bool]()
    full = _Key[float]()
    empty = _Key[float]()
    full_accuracy = _Key[float | None]()
    full_forced_accuracy = _Key[float | None]()

    edges = _Key[int | None]()
    metric = _Key[float | None]()
    faithfulness = _Key[float | None]()
    error = _Key[float | None]()
    random = _Key[list[float | None] | None]()
    accuracy = _Key[float | None]()
    forced_accuracy = _Key[float | None]()
    agreement = _Key[float | None]()

    cpr = _Key[float | None]()
    cmd = _Key[float | None]()

    @property
    def notices(self) -> list[str]:
        return list(self.get("notices", ()))

    @property
    def subtasks(self) -> "pd.DataFrame":
        """For one circuit, a row for each subtask: n, faithfulness, its standard error, and accuracies."""
        rows = self.get("subtasks", {})
        return frame(list(rows.values()), index=list(rows)).rename_axis("name")

    @property
    def curve(self) -> "pd.DataFrame":
        """For the whole curve, a row for each size of circuit under each ranking."""
        ranked = [(point, rank) for point in self.get("curve", ()) for rank in ("absolute", "signed")]
        return frame([{"fraction": point["fraction"], "rank": rank, **point[rank]} for point, rank in ranked])

    def __repr__(self) -> str:
        return "\n".join([*(self._of_curve() if "curve" in self else self._of_circuit()), *self.notices])

    def _of_curve(self) -> Iterator[str]:
        yield f"CPR is {_figure(self.cpr)} and CMD {_figure(self.cmd)}, {self._where()}."
        yield from _lines(self.curve.pivot(index="fraction", columns="rank", values="faithfulness"))
        yield from self.get("differs_from_mib", ())

    def _of_circuit(self) -> Iterator[str]:
        edges = counted(self["edges"], "edge")
        subject = f"Without {edges}, the model" if self.get("knockout") else f"A circuit of {edges}"
        error = "" if self.error is None else f" ± {self.error:.2f}"
        yield f"{subject} has a faithfulness of {_figure(self.faithfulness)}{error}, {self._where()}."
        if self.random:
            yield f"Random edges in their place give {', '.join(map(_figure, self.random))}."
        for name, key in ("accuracy", "accuracy"), ("forced accuracy", "forced_accuracy"):
            if key in self:
                yield f"Its {name} is {self[key]:.0%}, and the whole model's is {self[f'full_{key}']:.0%}."
        if "disagreement" in self:
            yield self["disagreement"]
        if len(subtasks := self.subtasks) > 1:
            yield from _lines(subtasks[["n", "faithfulness", "error"]])

    def _where(self) -> str:
        return f"under {self.metric_name} on {counted(self.n, 'unseen example' if self.fresh else 'scored example')}"


class Pruned(Evaluated):
    """A learned `circuit`, and the `mask` whose `top(k)` is one of any size. By key, what `edgewise prune` prints."""

    target = _Key[float | None]()
    nodes = _Key[list[str]]()
    file = _Key[str | None]()

    circuit: HardCircuit
    mask: SoftCircuit

    def __init__(self, printed: Mapping[str, Any], circuit: HardCircuit, mask: SoftCircuit) -> None:
        super().__init__(printed)
        self.circuit, self.mask = circuit, mask

    @property
    def sizes(self) -> "pd.DataFrame":
        """A row for each size that was tried, on the examples that chose among them."""
        return frame(self["sizes"], columns=["edges", "faithfulness", "error"])

    def _of_circuit(self) -> Iterator[str]:
        yield from super()._of_circuit()
        yield f"The run's top edges, as many and with no learning, give {_figure(self['unlearned']['faithfulness'])}."
        if self.file:
            yield f"The circuit is in {self.file}."


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.2f}"


def _lines(table: "pd.DataFrame") -> list[str]:
    return table.to_string(float_format="{:.2f}".format).splitlines()
