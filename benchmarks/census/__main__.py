"""`python -m benchmarks.census [TYPE ...]`: every causal type of transformers, tiny and random, against plain hooks.

With no types named, it also writes the table in docs/models.md. It fails if any type gets a wrong number.
"""

import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import transformers

from benchmarks.census.agreement import TOLERANCE, disagreements
from benchmarks.census.tiny_models import MODEL_TYPES, NotBuiltError, tiny_model
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import load_model
from tests import tiny

DOC = Path(__file__).parents[2] / "docs/models.md"
REASONS = {
    "passes through": "Refused: a norm, a scale or a mixing acts on the stream itself",
    "No list of blocks": "Refused: no single residual stream was found",
    "several depths|earlier state": "Refused: a sublayer reads the stream at another depth than its own",
    "token ids alone": "Refused: it does not run on token ids alone",
    "": "Refused: a sublayer does not give the model's own output when it is run by itself",
}


def outcome(model_type: str) -> tuple[str, str]:
    """The row of the table that a type belongs in, and the details."""
    try:
        model = load_model(tiny_model(model_type), tiny.tokenizer())
    except NotBuiltError as error:
        return "Could not be built", str(error)
    except EdgewiseError as error:
        return next(row for words, row in REASONS.items() if re.search(words, str(error))), str(error)
    try:
        errors = disagreements(model)
    except Exception as error:
        return "Scored, but the hooks could not check it", f"{type(error).__name__}: {error}"
    details = ", ".join(f"{method} {error:.0e}" for method, error in errors.items())
    if not all(error <= TOLERANCE for error in errors.values()):
        return "WRONG", details
    has_heads = any(".h" in name for name in model.transformer.graph.sources)
    return "Right, with heads" if has_heads else "Right, with whole sublayers", details


def table(types_by_row: dict[str, list[str]]) -> str:
    rows = sorted(types_by_row.items(), key=lambda item: (not item[0].startswith("Right"), -len(item[1])))
    lines = [f"| {row} | {len(types)} | {', '.join(types)} |" for row, types in rows]
    header = f"""\
        | result, with transformers {transformers.__version__} | count | types |
        | --- | --- | --- |
    """
    return textwrap.dedent(header) + "\n".join(lines) + "\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    types_by_row = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_TYPES:
        row, details = outcome(model_type)
        types_by_row[row].append(model_type)
        print(f"{model_type:<28}{row.partition(':')[0]}: {details}", flush=True)
    if not sys.argv[1:]:
        DOC.write_text(re.sub(r"(?m)^\| result, with transformers.*\n(\|.*\n)+", table(types_by_row), DOC.read_text()))
    sys.exit("WRONG" in types_by_row)
