"""A classifier's examples: texts, images or tensors, with a label for each.

Folders of images, tensors and PyTorch datasets become the rows of a table, in which each input stands by its name. An
image file is named by its path. An array in memory is named by a digest of its content, and can be found by that name
for as long as its task exists. Reading a table of text imports this module, so it does not import NumPy.

A table has `text` (or `sentence`, `review`, `input`) or `image` (or `path`, `file`, `filename`), and `label` (or
`labels`, `class`). Tensors come as (inputs, labels, subtasks), and a dataset's item is such a tuple or a dict. Inputs
in memory are limited to 2 GiB, and cannot be sent to workers.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, Self
from weakref import WeakValueDictionary

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import OWN_ANSWER, Example
from edgewise.tasks.files.advice import column_flags
from edgewise.tasks.files.headers import Rank, normalize
from edgewise.tasks.files.roles import Roles
from edgewise.tasks.files.table import Column, Table, check_row_count, limited_list
from edgewise.tasks.files.to_examples import Examples, check_is_data, typo_notes

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")

_IN_MEMORY = re.compile(r"(image|tensor) [0-9a-f]{16}")
_ARRAYS = WeakValueDictionary[str, Any]()


class ArrayName(str):
    """It keeps its array alive."""

    array: Any

    @classmethod
    def of(cls, array: Any, kind: str) -> Self:
        """The `kind` is "image" for the pixels of a picture, which a model's processor has yet to prepare."""
        content = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        name = cls(f"{kind} {content[:16]}")
        name.array = _ARRAYS.setdefault(str(name), array.copy())
        return name


def is_in_memory(name: str) -> bool:
    return bool(_IN_MEMORY.fullmatch(name))


def is_image_path(text: str) -> bool:
    return text.strip().lower().endswith(IMAGE_SUFFIXES)


def array_named(name: str) -> Any:
    if (array := _ARRAYS.get(name)) is None:
        raise EdgewiseError(
            f"The input {name!r} was given in memory, and this process does not have it. Give the same inputs again "
            "from Python as `task=`, without workers."
        )
    return array


def read_image_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise EdgewiseError(f"Cannot read the image {path[:200]!r}: {getattr(error, 'strerror', error)}.") from None


def content_key(name: str) -> str:
    """The same for equal inputs, whatever their files are called."""
    return name if is_in_memory(name) else hashlib.sha256(read_image_file(name)).hexdigest()


MAX_INPUT_BYTES = 2**31
_IN_ORDER = ("input", "label", "subtask")


def as_rows(source: Any) -> Any:
    """Anything else, such as a file or a DataFrame, is given back as it is."""
    if isinstance(source, str | Path):
        return list(_folder_rows(Path(source).expanduser())) if _is_folder(source) else source
    if _is_array(source):
        source = (source,)
    if isinstance(source, tuple) and source and _is_array(source[0]):
        source = _by_position(source)
    if isinstance(source, Mapping) and all(hasattr(column, "__len__") for column in source.values()):
        if len(lengths := set(map(len, source.values()))) > 1:
            raise EdgewiseError(f"The inputs, labels and subtasks differ in number: {sorted(lengths)}.")
        check_row_count("The task", max(lengths, default=0))
        source = [dict(zip(source, cells, strict=True)) for cells in zip(*source.values(), strict=True)]
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        return source
    count = len(source) if hasattr(source, "__len__") else 0
    check_row_count("The dataset", count)
    if hasattr(source, "__iter__"):
        return _named_rows(source, count)
    return _named_rows(map(source.__getitem__, range(count)), count) if hasattr(source, "__getitem__") else source


def _is_folder(source: object) -> bool:
    return isinstance(source, str | Path) and os.path.isdir(Path(source).expanduser())  # noqa: PTH112


def as_the_user_sees(notes: Sequence[str], source: object, roles: Roles) -> Sequence[str]:
    """The first note says how the columns were read, but a folder of images has none."""
    if not _is_folder(source):
        return notes
    label = "its folder as its label" if "answer" in roles.columns else "none has a label"
    return [f"Each image is read as an input, and {label}.", *notes[1:]]


def _folder_rows(folder: Path) -> Iterator[dict[str, str]]:
    """A subtask's images are shuffled, always in the same way, so that its first few have every label."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if is_image_path(path.name))
    shown = (path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.parts))
    paths = sorted(limited_list(str(folder), shown))
    depths = {len(path.parts): path for path in paths}
    if len(depths) != 1 or max(depths) > 3:
        has = f"has {' and '.join(map(str, islice(depths.values(), 2)))}" if paths else "holds no images"
        raise EdgewiseError(f"{folder} {has}. Put every image in SUBTASK/LABEL/, or every one in LABEL/.")
    for path in sorted(paths, key=lambda path: (path.parts[:-2], Random(path.as_posix()).random())):
        yield {"input": str(folder.absolute() / path), **dict(zip(_IN_ORDER[1:], path.parts[-2::-1], strict=False))}


def _by_position(cells: Sequence[Any]) -> dict[str, Any]:
    if len(cells) > len(_IN_ORDER):
        raise EdgewiseError("A tuple holds the input, the label and the subtask. For more, use a dict with names.")
    return dict(zip(_IN_ORDER, cells, strict=False))


def _named_rows(items: Any, count: int) -> Iterator[Any]:
    """`count` is how many there will be, or 0 if that is not known."""
    total = 0
    for number, item in enumerate(items, 1):
        item = _by_position(item) if isinstance(item, tuple | list) else item
        item = {"input": item} if _is_array(item) or _is_picture(item) else item
        if not isinstance(item, Mapping):
            yield item
            continue
        row = {key: _cell(value, f"Example {number:,}, under {key},") for key, value in item.items()}
        total += sum(cell.array.nbytes for cell in row.values() if isinstance(cell, ArrayName))
        if (size := total / number * max(count, number)) > MAX_INPUT_BYTES:
            raise EdgewiseError(
                f"The inputs would take {size / 2**30:.1f} GiB, past the limit of {MAX_INPUT_BYTES >> 30} GiB. "
                "Give some of them, such as a `torch.utils.data.Subset`. A few dozen for each subtask are enough."
            )
        yield row


def _cell(value: Any, where: str) -> Any:
    import numpy as np  # a table of text is read without it

    if _is_picture(value):
        return ArrayName.of(np.asarray(value if value.mode == "L" else value.convert("RGB")), "image")
    if not _is_array(value):
        return value
    if hasattr(value, "detach"):
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow else value).detach().cpu().numpy()
    if value.dtype.kind != "f":
        if value.size == 1:
            return value.item()
        raise EdgewiseError(f"{where} has numbers of the type {value.dtype}. Give the floats that the model takes.")
    if not np.isfinite(value).all():
        raise EdgewiseError(f"{where} has a NaN or an infinite number.")
    return ArrayName.of(value, "tensor")


def _is_array(value: object) -> bool:
    return (type(value).__module__.startswith("numpy") or hasattr(value, "detach")) and getattr(value, "ndim", 0) > 0


def _is_picture(value: object) -> bool:
    return type(value).__module__.startswith("PIL.")


_INPUTS = ("text", "sentence", "review", "image", "image_path", "path", "file", "filename", "file_name", "pixel_values")
LABELLED_HEADERS = dict.fromkeys(_INPUTS, "clean") | dict.fromkeys(("label", "labels", "class"), "answer")


def labelled_columns(table: Table, chosen: Mapping[str, str], source: object) -> tuple[Table, dict[str, str]]:
    """The table with each image's path made absolute, and `chosen` with the columns that only a classifier reads."""
    taken, filled = set(map(normalize, chosen.values())), dict(chosen)
    for role in {"clean", "answer"} - chosen.keys():
        free = [column for column in table.columns if column.name not in taken]
        known = [column for column in free if column.role == role and column.rank < Rank.LOOKALIKE]
        rivals = list(dict.fromkeys([*known, *(c for c in free if LABELLED_HEADERS.get(c.name) == role)]))
        if len(rivals) == 1:
            filled[role] = rivals[0].title
        elif len(rivals) > len(known) and len(rivals) > 1:
            raise table.header_error(
                f"has the columns {rivals[0].title} and {rivals[1].title}, and each could be the "
                f"{'input' if role == 'clean' else 'label'}. Choose one, as in {column_flags({role: rivals[0].title})}."
            )
    names = {normalize(filled[role]) for role in ("clean", "corrupted") if role in filled}
    inputs = [c for c in table.columns if c.name in names or (c.role == "corrupted" and c.rank <= Rank.SYNONYM)]
    texts = [text for column in inputs for row in table.rows for text in column.spellings(row)]
    if 2 * sum(map(is_image_path, texts)) <= len(texts):
        return table, filled
    folder = Path(source).expanduser().parent if isinstance(source, str | Path) else Path()
    found = _without_copies({column: _paths(column, folder) for column in inputs})
    return replace(table, columns=[c.with_cells(found[c]) if c in found else c for c in table.columns]), filled


def _paths(column: Column, folder: Path) -> dict[int, Path]:
    """A relative path starts from the table's own folder, or else from the working directory."""
    paths = {}
    for row in column.cells:
        if text := (column.text(row) or "").strip():
            spelt = [Path(each).expanduser() for each in (text, text.replace("\\", "/"))]
            path = next((p for start in (folder, Path()) for each in spelt if _is_file(p := start / each)), None)
            if path is None:
                raise column.error(row, f"{text[:200]!r}, which is no file in {folder.resolve()}. Mend the path.")
            paths[row] = path.absolute()
    return paths


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # the name is too long
        return False


def _without_copies(paths: Mapping[Column, Mapping[int, Path]]) -> dict[Column, dict[int, str]]:
    """A copy of a file gets the name of the first, so that it counts once. Only files of equal size are read."""
    sizes = {path: path.stat().st_size for by_row in paths.values() for path in by_row.values()}
    counts, firsts = Counter(sizes.values()), dict[str, str]()
    names = {p: firsts.setdefault(content_key(str(p)), str(p)) if counts[sizes[p]] > 1 else str(p) for p in sizes}
    return {column: {row: names[path] for row, path in by_row.items()} for column, by_row in paths.items()}


def labelled_examples(table: Table, roles: Roles) -> Examples:
    columns, examples = roles.columns, []
    if "correct_idx" in columns:
        raise table.header_error("has no column of labels. Name it, as in --column answer=HEADER.")
    for row in table.rows:
        if table.header_location:
            check_is_data(table.locations[row], columns, row)
        clean, corrupted = (columns[role].text(row) if role in columns else None for role in ("clean", "corrupted"))
        label, wrong = (columns[role].label(row) if role in columns else None for role in ("answer", "wrong_answer"))
        if clean is None:
            raise columns["clean"].blank_error(row)
        examples.append(Example(clean, label or OWN_ANSWER, corrupted=corrupted, wrong_answer=wrong))
    meanings = {"clean": "the input", "answer": "the label", "corrupted": "the corrupted input"}
    return Examples(
        examples,
        [roles.describe(**meanings, wrong_answer="the wrong label"), *table.notes],
        typo_notes(table, examples),
    )


def named_inputs(roles: Roles) -> Sequence[str]:
    """The table's images or tensors, the clean ones first. There are none in a table of texts."""
    columns = (roles.columns[role] for role in ("clean", "corrupted") if role in roles.columns)
    cells = [cell for column in columns for cell in column.cells.values() if isinstance(cell, str) and cell.strip()]
    is_named = sum(is_in_memory(cell) or is_image_path(cell) for cell in cells)
    return tuple(cells) if 2 * is_named > len(cells) else ()
