"""Shared memory on which each rank posts what it is about to issue, and sees whether a peer disagrees.

Nobody waits for anybody: a handshake would deadlock legal programs that use async ops. Whoever comes first
issues its op, which cannot complete alone, and a later rank that disagrees does not.

The board is a hash table with a column for each rank. A cell holds 48 bits of a claim's key and 16 of its
value. A collision can hide a mismatch, which the diagnosis still finds; inventing one takes a 62-bit match.
"""

import mmap
import os
from hashlib import blake2b

_ROWS = 1 << 14
_VALUE_BITS = 16
_VALUE_MASK = (1 << _VALUE_BITS) - 1

Claim = tuple[int, int]
"""The digests of a subject and of what this rank says about it."""


def digest(value: object) -> int:
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=7).digest(), "little")


class Board:
    def __init__(self, fd: int | None, rank: int, nproc: int) -> None:
        """With no file it is this rank's alone, and never contradicted."""
        length = _ROWS * nproc * 8
        if fd is not None:
            os.ftruncate(fd, length)
        self._cells = memoryview(mmap.mmap(-1 if fd is None else fd, length)).cast("Q")
        self._rank = rank
        self._nproc = nproc

    def post(self, claims: list[Claim], seq: int) -> list[tuple[int, int]]:
        posted = []
        for subject, value in claims:
            key = hash((subject, seq)) & (2**64 - 1)  # hashes of ints are not salted
            row, cell = key % _ROWS * self._nproc, key & ~_VALUE_MASK | value & _VALUE_MASK
            self._cells[row + self._rank] = cell
            posted.append((row, cell))
        return posted

    def contradicted(self, posted: list[tuple[int, int]]) -> bool:
        """Call this after a system call, whose fence makes one of two racing ranks see the other."""
        return any(
            0 < other ^ cell <= _VALUE_MASK for row, cell in posted for other in self._cells[row : row + self._nproc]
        )
