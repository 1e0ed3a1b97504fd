"""The `tokenmill` program. A command is a module in `commands/` and an entry in `COMMANDS`.

A module in `GROUPS` has several, such as `keys add`, and its docstring is the group's help.
"""

import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from tokenmill import __version__
from tokenmill.errors import StartupError
from tokenmill_ops.commands import jobs, keys, models, workers
from tokenmill_ops.commands.api import api
from tokenmill_ops.commands.batch import batch
from tokenmill_ops.commands.bench import bench
from tokenmill_ops.commands.chores import chores
from tokenmill_ops.commands.doctor import doctor
from tokenmill_ops.commands.serve import serve
from tokenmill_ops.commands.status import status
from tokenmill_ops.commands.usage import usage
from tokenmill_ops.commands.worker import worker
from tokenmill_ops.flags import SettingsError, with_flags
from tokenmill_ops.supervisor.child import CAUSE_DESCRIPTOR_VARIABLE

COMMANDS: tuple[Callable[..., None], ...] = (
    serve,
    api,
    worker,
    chores,
    batch,
    status,
    bench,
    doctor,
    usage,
)
GROUPS = {"keys": keys, "jobs": jobs, "workers": workers, "models": models}


def main() -> None:
    # At the default of 700, collections take a sixth of a worker's start.
    gc.set_threshold(50_000)
    try:
        build_app()(prog_name="tokenmill")
    except StartupError as error:
        _report(" ".join(str(error).split()))
        sys.exit(2 if isinstance(error, SettingsError) else 1)


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # boxed help cuts long flags short in 80 columns
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_program)
    for command in COMMANDS:
        app.command()(with_flags(command))
    for name, module in GROUPS.items():
        group = typer.Typer(help=module.__doc__, no_args_is_help=True, rich_markup_mode=None)
        for command in module.COMMANDS:
            group.command(_name_of(command))(with_flags(command))
        app.add_typer(group, name=name)
    return app


def every_command() -> dict[str, Callable[..., None]]:
    """By the words that run it."""
    return {_name_of(command): command for command in COMMANDS} | {
        f"{name} {_name_of(command)}": command
        for name, module in GROUPS.items()
        for command in module.COMMANDS
    }


def _name_of(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve language models from a fleet of workers behind a Redis queue."""


def _report(cause: str) -> None:
    """Tells the supervisor if there is one, so that ten failed workers still make one line."""
    if descriptor := os.environ.get(CAUSE_DESCRIPTOR_VARIABLE):
        os.write(int(descriptor), cause.encode(errors="replace"))
    else:
        print(f"tokenmill: error: {cause}", file=sys.stderr)
