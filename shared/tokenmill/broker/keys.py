"""Every Redis key and channel. The scripts build the same names with `key(kind, ...)`.

The only others are a stored conversation's hash, the key that the check at start tries, and those
that start with `rq:`, which are rq's own and hold nothing that has to last.
"""

import hashlib
from enum import StrEnum

LEDGER = "ledger"
"""Stands in a pool's place in the keys of files, batches and chores, which span pools."""


class Kind(StrEnum):
    """The keys of one pool: `tokenmill:{<pool>}:<kind>`, then the parts named below."""

    JOB = "job"
    """`:<job>`, a hash: the job's record and its state."""
    LOG = "log"
    """`:<job>`, a stream whose entry `0-<n>` ends with the nth event. Also the job's channel."""
    QUEUE = "queue"
    """`:<lane>`, a stream of every unfinished job. Its pending entries say who runs what."""
    WAITING = "waiting"
    """`:<lane>`, a sorted set of the jobs that no worker holds, by the time since when."""
    LINE = "line"
    """`:<affinity>:<lane>:<tenant>`, a sorted set of a tenant's waiting jobs, by submission."""
    TURNS = "turns"
    """`:<affinity>:<lane>`, a sorted set of the tenants with a line, by the tokens served."""
    SERVED = "served"
    """`:<lane>`, a hash: the tokens that each tenant has been served since jobs began to wait."""
    LINES = "lines"
    """`:<lane>`, a hash: each affinity that has a line, and the fingerprint of its jobs."""
    UNSERVED = "unserved"
    """A hash: for each `<lane>:<affinity>` that no live worker can run, why and since when."""
    PREFIX = "prefix"
    """`:<hash>`, a string: the worker that last claimed a prompt with this start."""
    RESERVED = "reserved"
    """A sorted set of `<job> <worker>`, by the time until which the job waits for that worker."""
    SHARDS = "shards"
    """In a model's first shard, a sorted set of the others' ids."""
    PASSED_OVER = "passed-over"
    """A hash: for each lane, how many claims in a row went to more urgent ones."""
    DEADLINES = "deadlines"
    """A sorted set of unfinished jobs, by deadline."""
    RETAINED = "retained"
    """A sorted set of ended jobs, by the end of their retention."""
    LISTING = "listing"
    """`:<tenant>`, a sorted set of a tenant's job ids."""
    UNFINISHED = "unfinished"
    """`:<tenant>`, the set of unfinished jobs that count against a tenant's limit.

    In the ledger, the set of its unfinished batches."""
    SPENT = "spent"
    """`:<tenant>`, a hash: the tokens that a tenant used in each of the last 60 seconds."""
    WORKERS = "workers"
    """A hash: what each worker last said about itself."""
    HEARTBEATS = "heartbeats"
    """A sorted set of workers, by the time at which their leases run out."""
    ROOM = "room"
    """A sorted set of workers, by their free places."""
    WAKE = "wake"
    """`:<worker>`, the channel on which a worker hears of new jobs: `~` if they can wait a moment.

    A job's id says that the job, in which it had a fault, has completed. After `?`, it says that
    there is news of a job that it holds. A lone `?` says that there is a new shard."""
    HOOKED = "hooked"
    """A sorted set of the tenants that have a webhook, by when a process last said so."""
    OUTBOX = "outbox"
    """`:<tenant>`, a sorted set of `<version> <type> <id> <time>` events, by their next attempt."""
    DISMISSED = "dismissed"
    """`:<worker>`, a string that is there for a while once an admin has asked it to leave."""
    ENDINGS = "endings"
    """A stream of the endings that no worker wrote, until a front end logs them."""
    COUNTS = "counts"
    """A hash: the endings of each status, and the `lost_workers`, that there have ever been."""
    USAGE = "usage"
    """`:<tenant>`, a hash of `<day> <figure>`. In the ledger, of `<day> <figure> <pool>`."""
    USERS = "users"
    """A sorted set of the tenants that have usage."""

    # The ledger has UNFINISHED, HOOKED, OUTBOX, USAGE, USERS, and these.
    RECORD = "record"
    """`:<file or batch>`, a hash."""
    INDEX = "index"
    """`:<listing>:<tenant>`, a sorted set of the ids in one of a tenant's listings."""
    CHECKPOINT = "checkpoint"
    """`:<batch>`, a string: how far a running batch has come, and its rows in the queues."""
    RESULTS = "results"
    """`:<batch>`, a string: the latest results, until they are enough to be worth a file."""
    AGENDA = "agenda"
    """`:<chore>`, a sorted set of that chore's subjects, by the time at which they are due."""
    LEASES = "leases"
    """`:<chore>`, a hash: the lease on each subject that is being worked on."""
    ROSTER = "roster"
    """A hash of the keys and models that an admin has added or removed."""
    OFFERS = "offers"
    """A hash: for each pool, its model's name and when a front end last served it."""

    # Stored conversations share this one.
    HOLDS = "holds"
    """A sorted set: when to check next that a response which holds a part of one still exists."""


def pool_prefix(pool: str) -> str:
    """The braces are a hash tag, which keeps a pool in one slot of a Redis Cluster."""
    return f"tokenmill:{{{pool}}}:"


def pool_key(pool: str, kind: Kind, *parts: str) -> str:
    return pool_prefix(pool) + ":".join([kind, *parts])


def ledger_key(kind: Kind, *parts: str) -> str:
    return pool_key(LEDGER, kind, *parts)


def idempotency_key(tenant: str, key: str) -> str:
    """A string, `<digest of the request> <id>`. Hashed, since the key is a user's text."""
    digest = hashlib.sha256(f"{len(tenant)}:{tenant}{key}".encode()).hexdigest()
    return f"tokenmill:idempotency:{digest[:32]}"


def admission_key(tenant: str) -> str:
    """A string, there while a front end checks a job against the last of a tenant's limit."""
    return f"tokenmill:admission:{tenant}"
