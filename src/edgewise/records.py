"""Typed results that are also the stored format. pydantic checks them, and converts them to and from JSON."""

import hashlib
import json
import math
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

T = TypeVar("T")

Number = Annotated[float | None, AfterValidator(lambda x: x if x is None or math.isfinite(x) else None)]
"""A figure that may not exist. Arrays mark that with NaN, which becomes None here, since JSON has no NaN."""

Matrix = list[list[Number]]

IfPresent = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A key that only some results have. While it is None, the JSON lacks it."""


class Record(BaseModel):
    """An immutable result. Its field names are keys of stored files, so a field is never renamed or removed."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    def to_json(self) -> dict[str, Any]:
        """As plain dicts, lists and numbers."""
        return self.model_dump(mode="json")


class SparseRecord(Record):
    """A record in which a null key differs from an absent one. Its JSON has only the keys that it was given."""

    @model_serializer(mode="wrap")
    def _given_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


def digest(value: object) -> str:
    """A hash of anything that JSON can hold, and of dataclasses and arrays. Models' fingerprints and the seeds of
    random controls are made of these, so what it gives for JSON must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_contents).encode()).hexdigest()


def _contents(value: Any) -> object:
    """A dataclass stands for the fields by which it is compared."""
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
    return [value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
