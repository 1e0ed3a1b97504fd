"""The ways in which a command can fail through no fault of its own."""

from redis import exceptions

AWAY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.AskError,
    exceptions.TryAgainError,
    OSError,
)
_AWAY_REPLIES = ("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED")


class StoreUnavailable(Exception):
    """The store did not answer. The command may or may not have run."""


class StoreFull(Exception):
    """The store is at its memory limit, and the command did not run."""


def is_outage(error: BaseException) -> bool:
    """Whether one of redis-py's errors may pass with time."""
    return isinstance(error, AWAY) or str(error).startswith(_AWAY_REPLIES)


def is_from_former_primary(error: Exception) -> bool:
    """Whether the server is a replica, or has lost its own as one does when it is replaced."""
    is_replica = isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
    return is_replica or str(error).startswith("NOREPLICAS")
