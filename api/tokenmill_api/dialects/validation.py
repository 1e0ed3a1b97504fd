"""The rules that every body is read by: null is unset, and each refusal names its parameter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tokenmill.errors import RequestError
from tokenmill_api.limits import MAX_LOGPROBS, MAX_PHRASE_LENGTH, spell_path

_T = TypeVar("_T")

Items: TypeAlias = Annotated[list[_T], Field(fail_fast=True)]
"""Reporting every fault of a long list would take far longer than reading it."""
Entries: TypeAlias = Annotated[dict[str, _T], Field(fail_fast=True)]
Phrase: TypeAlias = Annotated[str, Field(min_length=1, max_length=MAX_PHRASE_LENGTH)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**31)]
Schema: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Refusal:
    """Of a parameter that other servers know. Ignoring it would change the reply in silence."""

    reason: str
    neutral: tuple[Any, ...] = ()
    """Values that ask for nothing, and so pass."""


class Fields(BaseModel):
    """An object in a body. Unknown keys are ignored, and no value is coerced."""

    model_config = ConfigDict(strict=True, frozen=True, use_attribute_docstrings=True)

    refusals: ClassVar[Mapping[str, Refusal]] = {}

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _explain(error, body) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        stated = {name: value for name, value in fields.items() if value is not None}
        for name, refusal in cls.refusals.items():
            if name in stated and stated.pop(name) not in refusal.neutral:
                raise _RefusedError(name, refusal.reason)
        return stated


class _RefusedError(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        self.name = name
        self.reason = reason


def _explain(error: ValidationError, body: dict[str, Any]) -> RequestError:
    faults = [(_path(fault, body), fault) for fault in error.errors(include_url=False)]
    path, fault = max(
        (entry for entry in faults if entry[0][:1] == faults[0][0][:1]),
        key=lambda entry: _relevance(*entry),
    )
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, _RefusedError):
        path.append(cause.name)
        message = f"'{spell_path(path)}' is not supported: {cause.reason}."
        code = "unsupported_parameter"
    elif fault["type"] == "missing":
        path.append(fault["loc"][-1])
        message, code = f"'{spell_path(path)}' is required.", "missing_required_parameter"
    else:
        detail = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
        message, code = (
            f"Invalid '{spell_path(path)}': {str(cause or detail)[:500]}.",
            "invalid_value",
        )
    return RequestError(message, param=spell_path(path[:1]) or None, code=code)


def _relevance(path: list[str | int], fault: ErrorDetails) -> tuple[bool, int, bool]:
    """Of a union's branches, the one meant is the one that read furthest into the value."""
    return fault["type"] == "too_long", len(path), not fault["type"].endswith("_type")


def _path(fault: ErrorDetails, value: Any) -> list[str | int]:
    """The fault's location, less the steps that only name a branch of a union."""
    path: list[str | int] = []
    for step in fault["loc"]:
        is_key = isinstance(value, dict) and value.get(step) is not None
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]
    return path
