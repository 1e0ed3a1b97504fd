from tokenmill.settings import ApiSettings


def api(settings: ApiSettings) -> None:
    """Run a front end: the OpenAI API in front of the queues."""
    from tokenmill_api.main import run

    run(settings)
