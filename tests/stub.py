"""`python -m tests.stub` writes src/edgewise/__init__.pyi, which gives editors and mypy each function's options."""

import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import edgewise

STUB = Path(__file__).parents[1] / "src/edgewise/__init__.pyi"
_OPENING = """\
# `python -m tests.stub` writes this file from options/commands.py and the functions' docstrings.
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
"""


def stub() -> str:
    imports, definitions = [], []
    for name in edgewise.__all__:
        value = getattr(edgewise, name)
        if hasattr(value, "options"):
            returned = inspect.signature(value).return_annotation
            if returned and returned.__name__ not in edgewise.__all__:
                imports.append(_import(returned, returned.__name__, ""))
            definitions += _function(value)
        elif hasattr(value.__init__, "options"):
            imports.append(_import(value, name, f" as _{name}"))
            definitions += [f"class {name}(_{name}):", *(f"    {line}" for line in _function(value.__init__))]
        else:
            imports.append(_import(value, name, f" as {name}"))
    text = "\n".join([_OPENING, *imports, "", *definitions])
    for words in ["check", "--fix-only"], ["format"]:
        command = [sys.executable, "-m", "ruff", *words, "--quiet", "--stdin-filename", STUB]
        text = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    return text


def _import(value, name: str, alias: str) -> str:
    return f"from {value.__module__.removeprefix('edgewise')} import {name}{alias}"


def _function(function) -> Iterator[str]:
    signature = re.sub(r"\b(?:collections\.abc|typing|pathlib|edgewise[\w.]*)\.", "", str(inspect.signature(function)))
    signature = signature.replace("Ellipsis", "...")
    signature = re.sub(r"\b(dtype|device): str\b", r"\1: str | torch.\1", signature)  # options/ imports no PyTorch
    yield f"def {function.__name__}{signature}:"
    text = f'"""{inspect.getdoc(function)}"""' if function.__doc__ else "..."
    yield from (f"    {line}" for line in text.splitlines())


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
