"""Which collectives take a tensor from one set of placements to another.

A state has an entry for each axis of the mesh: the dim that it shards, REPLICATED or PARTIAL. A
plan depends only on the two states and the mesh's sizes, so all ranks make the same one.
"""

import functools
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

REPLICATED, PARTIAL = -1, -2

State: TypeAlias = tuple[int, ...]


def _axes(state: Sequence[int], dim: int) -> list[int]:
    return [axis for axis, entry in enumerate(state) if entry == dim]


def lies_within(state: State, target: State) -> bool:
    """Whether every rank's shard in `state` is a part of its shard in `target`."""
    wanted = [(dim, _axes(target, dim)) for dim in target if dim >= 0]
    return all(_axes(state, dim)[: len(axes)] == axes for dim, axes in wanted)


def _neighbours(state: State, target: State) -> Iterator[tuple[int, State]]:
    """The states that one collective along one axis reaches."""
    for axis, before in enumerate(state):
        for after in {target[axis], REPLICATED} - {before}:
            # An axis splits what the earlier ones leave, so only a dim's last axis can change.
            if not any(dim >= 0 and dim in state[axis + 1 :] for dim in (before, after)):
                yield axis, (*state[:axis], after, *state[axis + 1 :])


def _elements_received(before: int, after: int, held: int, ranks: int) -> int:
    if before == REPLICATED:
        return 0
    if after == REPLICATED and before != PARTIAL:
        return held * (ranks - 1)
    return held // ranks * (ranks - 1) * (2 if after == REPLICATED else 1)


@functools.lru_cache(1024)
def steps(source: State, target: State, sizes: tuple[int, ...]) -> tuple[tuple[int, State], ...]:
    """The axis of each step and the state after it, for the fewest bytes received.

    Of plans that receive as much, it takes the one that allocates least beside the result.
    """

    def held(state: State) -> int:  # Of a tensor whose size makes every division exact.
        parts = math.prod(size for size, entry in zip(sizes, state, strict=True) if entry >= 0)
        return math.prod(sizes) ** 2 // parts

    queue: list[tuple[int, int, int, tuple[tuple[int, State], ...]]] = [(0, 0, 0, ())]
    seen = set()
    while True:  # Replicating along every axis, and then sharding, always gets there.
        received, allocated, count, path = heapq.heappop(queue)
        state = path[-1][1] if path else source
        if state == target:
            return path
        if state in seen:
            continue
        seen.add(state)
        for axis, after in _neighbours(state, target):
            cost = _elements_received(state[axis], after[axis], held(state), sizes[axis])
            memory = held(after) if cost and not lies_within(after, target) else 0
            entry = received + cost, allocated + memory, count + 1, (*path, (axis, after))
            heapq.heappush(queue, entry)


@functools.lru_cache(1024)
def has_intermediates(source: State, target: State, sizes: tuple[int, ...]) -> bool:
    """Whether a collective of the plan gives a tensor that is no part of the result."""
    state = source
    for axis, after in steps(source, target, sizes):
        if state[axis] != REPLICATED and not lies_within(after, target):
            return True
        state = after
    return False
