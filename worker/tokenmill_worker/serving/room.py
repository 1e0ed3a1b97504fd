"""The room rule: how much of a worker each job takes, and so what is left for more.

The claiming script has no rule of its own. It is told the room that is left here, and what each
job needs, and subtracts the one from the other.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.broker.consumer import Room
from tokenmill.jobs import Lane
from tokenmill_worker.interface import Capacity
from tokenmill_worker.serving.leases import JobLease, LeaseState


class Share(NamedTuple):
    sequences: int
    tokens: int


def credit_sharing(leases: Iterable[JobLease], used_tokens: int) -> None:
    """Gives the jobs in the engine, oldest claim first, their `shared_tokens`.

    What they share is what they would take apart, less what the engine really uses. It goes first
    to those that found a prefix cached, and of these to the first that would have to make way.
    """
    lengths = {each: each.longest_sequence for each in leases if each.takes_room}
    # Before its first token a job counts in `used_tokens` with a prompt.
    lengths = {each: length or min(map(len, each.job.prompts)) for each, length in lengths.items()}
    left = max(sum(lengths.values()) - used_tokens, 0)
    in_order = sorted(lengths, key=lambda each: each.priority)[::-1]
    for lease in in_order:
        lease.shared_tokens = min(left, lease.cached_tokens, lengths[lease])
        left -= lease.shared_tokens
    for lease in in_order if left else ():
        more = min(left, lengths[lease] - lease.shared_tokens)
        lease.shared_tokens, left = lease.shared_tokens + more, left - more


def least_tokens(lease: JobLease) -> int:
    """What has to be free for the job to run."""
    return max(lease.needed_tokens - lease.shared_tokens, 0)


def share_of(lease: JobLease, capacity: Capacity) -> Share:
    """Choices are admitted gradually, so a job counts for its least, or half a worker at most."""
    # Clients embed a corpus in several large requests at once, and a query must get in beside them.
    parts = 8 if lease.job.pooling and lease.job.lane is Lane.INTERACTIVE else 2
    choices = lease.job.num_choices - lease.finished_choices
    most_tokens = min(lease.footprint.most_tokens, capacity.tokens // parts) - lease.shared_tokens
    return Share(
        min(choices, math.ceil(capacity.sequences / parts)), max(least_tokens(lease), most_tokens)
    )


def is_discounted(lease: JobLease, capacity: Capacity) -> bool:
    """Whether its share is less than the whole job, which is what its claim has subtracted."""
    sequences, tokens = share_of(lease, capacity)
    return sequences < lease.job.num_choices or tokens < lease.footprint.most_tokens


def no_room() -> list[Room]:
    return [Room(0, 0) for _ in Lane]


def free_room(leases: Iterable[JobLease], capacity: Capacity) -> list[Room]:
    """For each lane, what is left by the jobs that are at least as urgent."""
    room = {lane: Room(capacity.sequences, capacity.tokens) for lane in Lane}
    by_priority, wanted_places = list(room.values()), [0] * len(Lane)
    for lease in leases:
        if lease.state is LeaseState.ISOLATED:
            return no_room()
        if not lease.takes_room:
            continue
        sequences, tokens = share_of(lease, capacity)
        room[lease.job.lane].in_use = True
        for each in by_priority[lease.priority :]:
            each.sequences -= sequences
            each.tokens -= tokens
        whole = lease.footprint.most_tokens - lease.shared_tokens
        for below in range(lease.priority + 1, len(Lane)):
            wanted_places[below] += lease.job.num_choices - lease.finished_choices
            by_priority[below].overbooked_tokens += max(whole - tokens, 0)
    for each, places in zip(by_priority, wanted_places, strict=True):
        if places >= capacity.sequences:
            each.overbooked_tokens = capacity.tokens
    return by_priority


def displaced(
    leases: Iterable[JobLease], capacity: Capacity, by_priority: int = -1
) -> list[JobLease]:
    """The jobs less urgent than `by_priority` that no longer fit, given oldest claim first.

    A job that could be claimed with the room that is left stays, or it would come straight back.
    """
    sequences, tokens = capacity.sequences, capacity.tokens
    running = sorted((each for each in leases if each.takes_room), key=lambda each: each.priority)
    found = []
    for lease in running:
        fits = lease is running[0] or (sequences > 0 and tokens >= least_tokens(lease))
        if lease.priority > by_priority and not fits:
            found.append(lease)
        else:
            share = share_of(lease, capacity)
            sequences, tokens = sequences - share.sequences, tokens - share.tokens
    return found
