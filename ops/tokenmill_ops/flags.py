"""Turns the fields of a settings class into flags.

Flags stay text until pydantic reads them, so a flag and its variable are checked by the same code.
"""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from tokenmill.errors import StartupError


class SettingsError(StartupError):
    """A flag or a variable has a value that cannot be used."""


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings` parameter with a flag for each field of its class.

    Its other parameters stay ordinary typer arguments and options.
    """
    fields = settings_class_of(command).model_fields

    def run(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in fields}
        command(settings=load_settings(settings_class_of(command), flags), **arguments)

    own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.name != "settings"]
    parameters += [_parameter(name, field) for name, field in fields.items()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def settings_class_of(command: Callable[..., None]) -> type[BaseSettings]:
    settings_class: type[BaseSettings] = inspect.get_annotations(command)["settings"]
    return settings_class


def load_settings(settings_class: type[BaseSettings], flags: Mapping[str, Any]) -> BaseSettings:
    """Settings from the flags that were given, then the environment, then the defaults."""
    try:
        return settings_class(**_given(flags))
    except ValidationError as error:
        # The value is left out: it may be a key, or a URL with a password.
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            name = str(problem["loc"][0])
            cause = f"{flag_for(name)} ({variable_for(name)}): {cause[0].lower()}{cause[1:]}"
        raise SettingsError(cause) from None


def as_variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """The environment in which another process reads the same values, out of sight of `ps`."""
    return {
        variable_for(name): _join(value) if isinstance(value, list | tuple) else str(value)
        for name, value in _given(flags).items()
    }


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_for(name: str) -> str:
    return f"TOKENMILL_{name.upper()}"


def choices_of(field: FieldInfo) -> list[str]:
    literals = (kind for kind in _alternatives(field) if get_origin(kind) is Literal)
    return [str(choice) for literal in literals for choice in get_args(literal)]


def default_of(field: FieldInfo) -> str:
    """The default as a user would type it. Empty where there is none to show."""
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, list):
        return ",".join(map(str, default))
    if isinstance(default, float):
        return f"{default:.12g}"
    if isinstance(default, bool):
        return str(default).lower()
    return "" if default in (None, {}) else str(default)


def _join(values: Sequence[str]) -> str:
    """As `Names` reads it: with commas, or as a JSON array if they would change a value."""
    is_plain = all(value and value == value.strip() and not {*value} & {*",["} for value in values)
    return ",".join(values) if is_plain else json.dumps(values)


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, [], ())}


def _alternatives(field: FieldInfo) -> list[Any]:
    """The field's type and, if it is a union or a list, the types inside it."""
    return [field.annotation, *get_args(field.annotation)]


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    default = default_of(field)
    notes = f"env: {variable_for(name)}" + (f"; default: {default}" if default else "")
    kind: Any = str | None
    if bool in _alternatives(field):
        kind = bool | None
    elif any(get_origin(each) is list for each in _alternatives(field)):
        kind = list[str] | None
    declaration = flag_for(name) + (f"/{flag_for(f'no_{name}')}" if kind == bool | None else "")
    option = typer.Option(
        declaration,
        help=f"{field.description or ''}  [{notes}]",
        metavar=_metavar(field),
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _metavar(field: FieldInfo) -> str:
    if choices := choices_of(field):
        return "|".join(choices)
    return "NUMBER" if {int, float} & set(_alternatives(field)) else "TEXT"
