"""A program that follows the manual of 0.2.0 keeps working. release-0.2.txt has that manual's names, and its flags.

A name leaves that file only with an upgrade step in CHANGELOG.md.
"""

import re
from functools import reduce
from inspect import signature
from pathlib import Path

import pytest

import edgewise
from edgewise.records import Record
from edgewise.store import formation, scores, summaries  # noqa: F401  (they declare the records)
from tests.test_documented import FLAGS, ROOT, has_attribute, has_flag

SECTIONS = re.findall(r"\[(\w+) of (.*)\]\n([^[]*)", Path(__file__).with_name("release-0.2.txt").read_text())
ONLY_FLAGS = {"--dry-run", "--between", "--figures"}


def public(name):
    return reduce(getattr, name.split("."), edgewise)


def keys_of(record):
    return {*record.model_fields}.union(*map(keys_of, record.__subclasses__()))


def missing(kind, owner, names):
    if kind == "flags":
        keywords = [flag[2:].replace("-", "_") for flag in names if flag not in ONLY_FLAGS]
        in_python = missing("keywords", owner, keywords) if keywords and owner != "report" else []
        return [flag for flag in names if not has_flag(FLAGS[owner], flag)] + in_python
    if kind == "keywords":
        return [name for name in names if name not in signature(public(owner)).parameters]
    if kind == "positional":
        taken = [name for name, each in signature(public(owner)).parameters.items() if each.kind < each.KEYWORD_ONLY]
        return [name for place, name in enumerate(names) if taken[place : place + 1] != [name]]
    if kind == "attributes":
        return [name for name in names if not has_attribute(public(owner), name)]
    if owner == "summaries":
        return sorted({*names} - keys_of(Record))
    report = "".join(path.read_text() for path in (ROOT / "src/edgewise/report").rglob("*.py"))
    return [name for name in names if f'"{name}"' not in report]


@pytest.mark.parametrize(
    ("kind", "owner", "names"), SECTIONS, ids=[f"{kind} of {owner}" for kind, owner, _ in SECTIONS]
)
def test_they_all_exist(kind, owner, names):
    assert set(missing(kind, owner, [*names.split(), "--gone"])) - {"gone"} == {"--gone"}
