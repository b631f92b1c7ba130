"""Whether the descriptions of GPT-2's IOI heads match the roles that Wang et al. (2022) give them."""

from collections.abc import Callable, Iterator

import edgewise
from benchmarks.measuring import GPT2, Row
from edgewise.studies.describe import Description


def _acts_at(head: Description) -> str:
    return head.places.index[0]


def _reads(head: Description) -> str:
    return head.attention.drop("first token", errors="ignore").index[0]


def _moves_the_name(head: Description, way: str) -> bool:
    direct = head.effects.loc["patched for the output alone", "value"]
    is_written = head.answers.loc["answer", way] > 0.5 and (direct > 0) == (way == "promoted")
    return (_acts_at(head), _reads(head)) == ("last token", "IO") and is_written


ROLES: dict[str, tuple[str, Callable[[Description], bool]]] = {
    "name mover": ("9.6 9.9 10.0", lambda head: _moves_the_name(head, "promoted")),
    "negative name mover": ("10.7 11.10", lambda head: _moves_the_name(head, "suppressed") and head.effect < 0),
    "S-inhibition": (
        "7.3 7.9 8.6 8.10",
        lambda head: (_acts_at(head), _reads(head)) == ("last token", "S2") and head.effect > 0,
    ),
    "induction": ("5.5 5.8 5.9 6.9", lambda head: (_acts_at(head), _reads(head)) == ("S2", "after S1")),
    "duplicate token": ("0.1 0.10 3.0", lambda head: _acts_at(head) == "S2" and "S1" in head.attention.index[:2]),
    "previous token": (
        "2.2 4.11",
        lambda head: _acts_at(head) == "after S1" and head.attention_by_distance.index[0] == 1,
    ),
}
"""Each role's heads, and what a description must say of one. The backup name movers act only once others are gone."""


def published_roles() -> Iterator[Row]:
    """Each head is described on 32 pairs, with the default corruption."""
    model = edgewise.PatchableModel(GPT2, device="cpu")
    run = edgewise.circuit("ioi", model, method="eap", n=4, accuracy_n=0, progress=False)
    matches = []
    for role, (heads, fits) in ROLES.items():
        for name in ("a{}.h{}".format(*head.split(".")) for head in heads.split()):
            print(described := run.describe(name, n=32, progress=False), flush=True)
            matches.append(fits(described))
            yield Row(f"{name} is described in its role: {role}", matches[-1], "")
    yield Row(f"Of {len(matches)} heads, described in their roles", sum(matches), "", least=16)
