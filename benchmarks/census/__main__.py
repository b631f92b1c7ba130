"""`python -m benchmarks.census [TYPE ...]`: every causal type of transformers, tiny and random, against plain hooks.

Each is saved as its publisher saves it, with any vision tower and in any quantised format, and is loaded by name.
With no types named, it also writes the table in docs/reference/families.md. It fails if any type gets a wrong number.
"""

import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks.census.agreement import TOLERANCE, disagreements, logits_error
from benchmarks.census.published import FORMATS, publish
from benchmarks.census.tiny_models import MODEL_TYPES, NotBuiltError, tiny_model
from edgewise import EdgewiseError
from edgewise.models.loading.language_model import LanguageModel, load_model

DOC = Path(__file__).parents[2] / "docs/reference/families.md"
REASONS = {
    "passes through": "Refused: a norm, a scale or a mixing acts on the stream itself",
    "No list of blocks": "Refused: no single residual stream was found",
    "several depths|earlier state": "Refused: a sublayer reads the stream at another depth than its own",
    "both ways": "Refused: a prompt's tokens attend to later ones",
    "token ids alone": "Refused: it does not run on token ids alone",
    "Cannot load|By its config": "Refused: transformers does not read its folder back",
    "": "Refused: a sublayer does not give the model's own output when it is run by itself",
}


def loaded_by_name(model_type: str) -> tuple[LanguageModel, float]:
    """The model from a folder like its publisher's, and how far its logits are from those of the published class."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        published = publish(tiny_model(model_type, published=True), Path(folder), FORMATS.get(model_type))
        model = load_model(folder, device="cpu")
    return model, logits_error(model, published)


def outcome(model_type: str) -> tuple[str, str]:
    """The row of the table that a type belongs in, and the details."""
    try:
        model, error_of_logits = loaded_by_name(model_type)
    except NotBuiltError as error:
        return "Could not be built", str(error)
    except EdgewiseError as error:
        return next(row for words, row in REASONS.items() if re.search(words, str(error))), str(error)
    try:
        errors = disagreements(model) | {"logits": error_of_logits}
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
    transformers.logging.disable_progress_bar()
    types_by_row = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_TYPES:
        row, details = outcome(model_type)
        types_by_row[row].append(model_type)
        print(f"{model_type:<28}{row.partition(':')[0]}: {details}", flush=True)
    if not sys.argv[1:]:
        DOC.write_text(re.sub(r"(?m)^\| result, with transformers.*\n(\|.*\n)+", table(types_by_row), DOC.read_text()))
    sys.exit("WRONG" in types_by_row)
