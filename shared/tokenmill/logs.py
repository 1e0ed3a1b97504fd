"""Log output. Lines name jobs by id and never hold a prompt."""

import logging


def configure_logging(level: str) -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        level=logging.WARNING,
        force=True,
    )
    for package in ("tokenmill", "tokenmill_api", "tokenmill_worker", "tokenmill_ops"):
        logging.getLogger(package).setLevel(level.upper())
