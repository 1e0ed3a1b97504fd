"""The blocks of the paged KV cache: who holds them, and which prefixes they still spell."""

import hashlib
from array import array
from collections import OrderedDict

from tokenmill_worker.scheduling.sequence import Sequence


class BlockPool:
    """Each block is empty, held by sequences, or idle: not held, but cached until it is needed.

    A full block is named by the SHA-256 of its tokens and its predecessor's name, starting from the
    group's salt. A weaker hash would let a crafted prompt collide with another's keys and values.
    """

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._holders = [0] * num_blocks
        # A stack, so that memory which has been touched is used again before fresh pages are.
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._idle)

    def attach(self, sequence: Sequence, max_cached_tokens: int) -> bool:
        """Gives a sequence its cached prefix and room for all its other tokens, or nothing."""
        cached = self._find_prefix(sequence, max_cached_tokens // self.block_size)
        num_revived = sum(block in self._idle for block in cached)
        num_new = self._blocks_for(len(sequence.token_ids)) - len(cached)
        if num_revived + num_new > self.num_available:
            return False
        for block in cached:
            self._holders[block] += 1
            self._idle.pop(block, None)
        sequence.blocks.extend(cached)
        sequence.num_computed_tokens = len(cached) * self.block_size
        return self.grow(sequence, len(sequence.token_ids))

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all, or changes nothing."""
        num_new = self._blocks_for(num_tokens) - len(sequence.blocks)
        if num_new > self.num_available:
            return False
        for _ in range(num_new):
            block = self._empty.pop() if self._empty else self._evict()
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Records that `num_tokens` are soundly computed, and caches the blocks that they fill."""
        first = sequence.num_computed_tokens // self.block_size
        sequence.num_computed_tokens = num_tokens
        for index in range(first, num_tokens // self.block_size):
            name = self._hash(sequence, index)
            if name not in self._block_by_hash:
                block = self._block_by_hash[name] = sequence.blocks[index]
                self._hash_by_block[block] = name

    def release(self, sequence: Sequence) -> None:
        # Tail first, so that eviction shortens a prefix and does not cut off its head.
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_by_block:
                self._idle[block] = None
            else:
                self._empty.append(block)
        del sequence.blocks[:]
        sequence.num_computed_tokens = 0

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block

    def _find_prefix(self, sequence: Sequence, max_blocks: int) -> list[int]:
        found = []
        for index in range(max_blocks):
            block = self._block_by_hash.get(self._hash(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            # The first byte keeps a salt from posing as the name of a block, and short sequences'
            # blocks from long ones, whose keys and values differ for the same tokens.
            kind = b"S" if sequence.is_short else b"s"
            parent = b"b" + hashes[-1] if hashes else kind + sequence.group.salt
            start = len(hashes) * self.block_size
            tokens = array("i", sequence.token_ids[start : start + self.block_size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]
