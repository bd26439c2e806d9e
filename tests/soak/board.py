"""Where each rank is, in a mapped file, which still tells after a rank has crashed or hung."""

import mmap
from pathlib import Path

_ISSUED, _BUSY, _FAILED = range(3)


class Board:
    """Each rank writes only its own row."""

    def __init__(self, folder):
        with open(Path(folder, "board"), "r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @classmethod
    def create(cls, folder, size):
        Path(folder, "board").write_bytes(bytes(size * 3 * 8))
        return cls(folder)

    def issue(self, rank, index):
        self._cells[3 * rank + _ISSUED] = index
        self.turn_to(rank, index)

    def turn_to(self, rank, index):
        self._cells[3 * rank + _BUSY] = index

    def fail(self, rank):
        self._cells[3 * rank + _FAILED] = 1

    def issued(self, rank):
        """The last operation that the rank has come to."""
        return self._cells[3 * rank + _ISSUED]

    def busy_with(self, rank):
        """The one that it is calling or finishing."""
        return self._cells[3 * rank + _BUSY]

    def failed(self, rank):
        return bool(self._cells[3 * rank + _FAILED])
