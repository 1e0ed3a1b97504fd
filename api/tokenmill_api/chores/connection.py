"""rq's connection. It is blocking, and it cannot be to a cluster, where rq's keys would scatter."""

from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisError, Sentinel
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MasterDownError, NoPermissionError, ReadOnlyError
from redis.retry import Retry

from tokenmill.broker.address import public_url, sentinel_group
from tokenmill.errors import StartupError

_CONNECT_SECONDS = 2
_REPLY_SECONDS = 15
# Each of rq's workers holds one while it waits.
_MAX_CONNECTIONS = 10_000


def connect(url: str) -> Redis:
    """Raises StartupError unless the store answers, and lets rq use its keys."""
    try:
        connection = _create(url)
        is_cluster = connection.info("cluster").get("cluster_enabled")
        if not is_cluster:
            connection.exists("rq:queues")
    except NoPermissionError as error:
        raise StartupError(
            f"Redis at {public_url(url)} refuses rq, whose user needs the ACL rules "
            f"~rq:* and +info: {error}"
        ) from error
    except (ValueError, TypeError):
        # The parser's own message may quote part of a password.
        raise StartupError(f"--chores-redis-url {public_url(url)} is not valid") from None
    except RedisError as error:
        raise StartupError(f"cannot reach Redis at {public_url(url)}: {error}") from error
    if is_cluster:
        raise _no_cluster()
    return connection


def _create(url: str) -> Redis:
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": _REPLY_SECONDS,
        "socket_connect_timeout": _CONNECT_SECONDS,
        "max_connections": _MAX_CONNECTIONS,
    }
    scheme, _, topology = urlsplit(url).scheme.partition("+")
    if topology == "cluster":
        raise _no_cluster()
    if topology == "sentinel":
        return _through_sentinel(url, scheme, options)
    # These close the connection, so that the next one finds the primary now behind the address.
    demotions = [ReadOnlyError, MasterDownError]
    return Redis.from_url(url, retry=Retry(NoBackoff(), 0), retry_on_error=demotions, **options)


def _through_sentinel(url: str, scheme: str, options: dict[str, Any]) -> Redis:
    parts = urlsplit(url)
    credentials = parts.netloc.rpartition("@")[0]
    # The blocking client's parser knows options that the async one does not.
    options = options | parse_url(f"{scheme}://{credentials}@?{parts.query}")
    if options.pop("connection_class", None):
        options["ssl"] = True
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    addresses, service, database = sentinel_group(url)
    sentinel = Sentinel(
        addresses,
        sentinel_kwargs=options | login | {"socket_timeout": _CONNECT_SECONDS, "retry": None},
    )
    master: Redis = sentinel.master_for(service, db=database, **options)
    return master


def _no_cluster() -> StartupError:
    return StartupError(
        "rq cannot use a Redis Cluster: give it a store of its own with --chores-redis-url"
    )
