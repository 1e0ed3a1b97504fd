import typer

from tokenmill_ops.flags import as_variables
from tokenmill_ops.supervisor.environment import split_lists
from tokenmill_ops.supervisor.settings import ServeSettings


def serve(settings: ServeSettings, context: typer.Context) -> None:
    """Run a store, a front end, chores and workers on this machine."""
    from tokenmill_ops.supervisor.main import run

    run(settings, as_variables(split_lists(context.params)))
