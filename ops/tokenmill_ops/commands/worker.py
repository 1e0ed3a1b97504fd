from tokenmill.settings import WorkerSettings


def worker(settings: WorkerSettings) -> None:
    """Run a worker: one model, generating for the jobs in its queues."""
    from tokenmill_worker.main import run

    run(settings)
