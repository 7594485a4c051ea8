"""The KV block pool and prefix cache: which blocks are in use, and which prefixes they hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from emberline.engine.sequence import Sequence


class BlockPool:
    """Reference-counted blocks. An unused full block stays in the prefix cache until it is evicted."""

    def __init__(self, size: int, block_tokens: int, spare: int | None = None) -> None:
        self.size = size
        self.block_tokens = block_tokens
        self._users = [0] * size
        self._spare = size if spare is None else spare
        self._touched = 0  # blocks from this index on have never been used, so they take no memory
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self._touched + len(self._blank) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The cached blocks that hold the sequence's prefix, up to the first token that needs logits."""
        found, needed = [], sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        for index in range(needed // self.block_tokens):
            block = self._block_of.get(self._hash(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def can_take(self, shared: list[int], fresh: int) -> bool:
        return fresh + sum(block in self._idle for block in shared) <= self.free

    def take(self, shared: list[int], fresh: int) -> list[int]:
        for block in shared:
            self._idle.pop(block, None)
        blocks = shared + [self._blank_block() for _ in range(fresh)]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def give_back(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # evict a prefix's end first: it is useless without the start
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Add to the prefix cache the blocks that the tokens `start:end` fill up."""
        for index in range(start // self.block_tokens, end // self.block_tokens):
            digest, block = self._hash(sequence, index), sequence.blocks[index]
            if self._block_of.setdefault(digest, block) == block:
                self._hash_of[block] = digest

    def unpublish(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]

    def _blank_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._touched < self.size and len(self._idle) <= self._spare:
            self._touched += 1
            return self._touched - 1
        block, _ = self._idle.popitem(last=False)
        self.unpublish([block])
        return block

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """Hash all tokens up to the block's end. SHA-256, because a collision would mix two prompts."""
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_tokens
            tokens = array("q", sequence.tokens[start : start + self.block_tokens]).tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else b"") + tokens).digest())
        return hashes[index]
