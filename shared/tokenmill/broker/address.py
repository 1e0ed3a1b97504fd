"""From a `--redis-url` to a client: one server, a Sentinel group or a cluster."""

from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tokenmill.errors import StartupError

Client: TypeAlias = Redis | RedisCluster

MAX_CONNECTIONS = 32
_CONNECT_SECONDS = 2
_SENTINEL_PORT, _SERVER_PORT = 26379, 6379
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel://HOSTS/SERVICE or redis+cluster://HOSTS"


def public_url(url: str) -> str:
    """The URL without its credentials and its query, either of which may hold a secret."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        return "(not a URL)"
    # An unescaped password may hold any delimiter, so cut at the last "@" first.
    before, _, location = rest.rpartition("@")
    return f"{scheme}://{'...' if '?' in before else location.partition('?')[0]}"


def create_client(url: str) -> Client:
    """The client never retries, so that its caller learns when a reply may have been lost."""
    options: dict[str, Any] = {
        "protocol": 2,
        # The caller keeps time. redis-py would use wait_for, which can swallow a cancellation.
        "socket_timeout": None,
        "socket_connect_timeout": _CONNECT_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        scheme, _, topology = urlsplit(url).scheme.partition("+")
        if topology == "sentinel":
            return _sentinel_client(url, options | _server_options(url, scheme))
        if topology == "cluster":
            return _cluster_client(url, options | _server_options(url, scheme))
        pool = BlockingConnectionPool.from_url(url, max_connections=MAX_CONNECTIONS, **options)
        pool.make_connection()  # refuses unknown options now rather than at the first command
        return Redis.from_pool(pool)
    except (ValueError, TypeError):
        # The parser's own message may quote part of a password.
        raise StartupError(
            f"--redis-url {public_url(url)} is not valid: it takes {_SCHEMES}, "
            "with special characters in a password percent-encoded"
        ) from None


def sentinel_group(url: str) -> tuple[list[tuple[str, int]], str, int]:
    """The sentinels' addresses, the service's name and the database's number."""
    service, _, database = urlsplit(url).path.strip("/").partition("/")
    return _addresses(url, _SENTINEL_PORT), unquote(service), int(database or 0)


def _sentinel_client(url: str, options: dict[str, Any]) -> Redis:
    addresses, service, database = sentinel_group(url)
    if not service:
        raise ValueError("no service name")
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel_options = options | login | {"socket_timeout": _CONNECT_SECONDS}
    sentinel = Sentinel(addresses, sentinel_kwargs=sentinel_options)
    client: Redis = sentinel.master_for(service, db=database, **options)
    return client


def _cluster_client(url: str, options: dict[str, Any]) -> RedisCluster:
    if urlsplit(url).path.strip("/") not in ("", "0") or options.get("db"):
        raise ValueError("a cluster has one database")
    nodes = [ClusterNode(*address) for address in _addresses(url, _SERVER_PORT)]
    return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)


def _addresses(url: str, default_port: int) -> list[tuple[str, int]]:
    hosts = [urlsplit(f"//{host}") for host in urlsplit(url).netloc.rpartition("@")[2].split(",")]
    return [(host.hostname or "localhost", host.port or default_port) for host in hosts]


def _server_options(url: str, scheme: str) -> dict[str, Any]:
    """The credentials, TLS and query options of a URL that lists several hosts."""
    parts = urlsplit(url)
    credentials = parts.netloc.rpartition("@")[0]
    options: dict[str, Any] = dict(parse_url(f"{scheme}://{credentials}@?{parts.query}"))
    if options.pop("connection_class", None):
        options["ssl"] = True
    return options
