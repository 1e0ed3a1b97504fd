"""What the scheduler knows of the work."""

from array import array
from collections import deque
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Group:
    """The sequences of one job. Groups of equal priority share the batch evenly."""

    priority: int
    """Lower runs first."""
    arrival: int
    """Unique, and lower for an earlier group."""
    salt: bytes
    """Groups share cached blocks only when this is equal."""
    waiting: deque["Sequence"] = field(default_factory=deque)
    num_running: int = 0


@dataclass(slots=True, eq=False)
class Sequence:
    """Tokens, and a count of computed tokens that chases their length.

    There are no phases: a prompt, a resumed output, the work lost to a preemption and the token
    just drawn are all tokens that have not been computed yet.
    """

    group: Group
    token_ids: list[int]
    """Only ever grows, but for a placeholder while a step is planned ahead."""
    num_scored_tokens: int | None = None
    """While the logits of every position are wanted: how many positions have given theirs."""
    num_computed_tokens: int = 0
    """These have their keys and values in `blocks`."""
    num_cached_tokens: int | None = None
    """What the prefix cache supplied when the sequence first ran."""
    running: bool = False
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    block_hashes: list[bytes] = field(default_factory=list)
    """Of the leading full blocks of `token_ids`. They outlast a preemption."""
    is_short: bool = False
    """Whether its blocks are computed with LongRoPE's short frequencies."""


@dataclass(slots=True, eq=False)
class Chunk:
    """A sequence's share of one step: `token_ids[start:end]`, and then the drafts."""

    sequence: Sequence
    start: int
    end: int
    num_logit_rows: int = 1
    """Logits are wanted for this many of the last tokens, drafts included."""
    drafts: tuple[int, ...] = ()
    is_void: bool = False
    """It was launched ahead, for a token that was then not drawn."""
