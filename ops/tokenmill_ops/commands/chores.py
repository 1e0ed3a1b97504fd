from tokenmill.settings import ChoresSettings


def chores(settings: ChoresSettings) -> None:
    """Run the rq jobs behind batches, webhooks and the expiry of files."""
    from tokenmill_api.chores.main import run

    run(settings)
