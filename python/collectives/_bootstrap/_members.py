"""The ranks of a group that is being made, and how they talk before they have a transport.

At each step a rank appends its number to a roll in the store. So any rank finds the late ones by
reading one key, however large the group.
"""

import contextlib
import copy
import json
import math
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import DistBackendError, PrefixStore, Store

from collectives import _settings, _torch
from collectives._api._info import backend_of
from collectives._bootstrap import _cores, _hosts
from collectives._extension import _C


class Unavailable(Exception):
    """A transport cannot work. All ranks raise it alike, with a reason that can follow "since"."""

    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected  # Normal for this kind of job, and so no cause for a warning.


class Connected(NamedTuple):
    connection: _C.Connection
    detail: str = ""


def ranks_in_words(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
    return f"rank{'s' if len(ranks) > 1 else ''} {shown}"


def root_of(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


class Members:
    """The ranks of a group, as they exchange JSON values through its store."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        group_id: str,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
        options: object = None,
        parent: "Members | None" = None,
    ) -> None:
        """As in torch, a default group has no `global_ranks`. A split group has a `parent`."""
        self.store, self.rank, self.size, self.timeout = store, rank, size, timeout
        self.global_ranks = list(global_ranks)
        description = _torch.argument_of_new_group("group_desc") or "undefined"
        self.name: str = group_id if description == "undefined" else description
        ranks = global_ranks if len(global_ranks) == size else range(size)
        self.label = _C.GroupLabel(self.name, group_id, description, list(ranks), rank)
        self.warn_after: float = _settings.value_or_default(options, "warn_after")
        self.watch: Iterator[float] | None = None  # The stall warning, which ends with the group.
        # Whether global_ranks are ranks of this process's default group. The members of a side
        # group, which has a store of its own, may each have a different default group.
        self.in_default_group: bool = parent.in_default_group if parent else self._is_of_default()
        self.doing = "creating"  # What errors say was happening to the group.
        self._keys: list[str] = []  # The store keys that this rank must delete.
        self._prefix = f"densecoll/{self._agree_on_prefix()}"
        self._round = 0
        self.hosts = [list(range(size))]  # The ranks of each host.
        self.networks = [""] * size  # Equal for ranks that share a loopback interface.
        self.shares_loopback = True

    def _is_of_default(self) -> bool:
        if not dist.is_initialized():
            return True
        return bool(self.global_ranks) and root_of(self.store) is root_of(_torch.default_store())

    def _agree_on_prefix(self) -> str:
        """Returns a fresh prefix for this group's keys, which rank 0 picks and tells each rank.

        A store can outlive a group, and under torchrun even its processes, so old keys cannot be
        trusted. Each rank posts a random nonce, reads the prefix from a key that is named after
        that nonce, and acknowledges it.
        """
        membership = zlib.crc32(repr((self.size, self.global_ranks)).encode())
        hello, nonce = f"densecoll/{membership}/hello", secrets.token_hex(8)
        self._sign(hello, nonce)
        if self.rank > 0:
            welcome = f"densecoll/welcome/{nonce}"
            self._poll(lambda: self.store.check([welcome]), lambda: self._absent(hello) or [0])
            name = self.store.get(welcome).decode()
            self._sign(f"densecoll/{name}/here")
            return name
        self._sign(here := f"densecoll/{nonce}/here")
        answered = set()

        def all_have_acked() -> bool:
            nonces, unacked = self._read(hello), self._absent(here)
            for rank in unacked if len(nonces) == self.size else ():
                if nonces[rank] not in answered:
                    self._set(f"densecoll/welcome/{nonces[rank]}", nonce)
                    answered.add(nonces[rank])
            return not unacked

        self._poll(all_have_acked, lambda: self._absent(hello) or self._absent(here))
        return nonce

    def _sign(self, roll: str, note: str = "") -> None:
        self.store.append(roll, f"{self.rank}:{note} ")  # type: ignore[attr-defined]
        if self.rank == 0:
            self._keys.append(roll)

    def _read(self, roll: str) -> dict[int, str]:
        """The latest note of each rank that has signed. This one must be among them."""
        entries = (entry.split(":") for entry in self.store.get(roll).decode().split())
        return {int(rank): note for rank, note in entries}

    def _absent(self, roll: str) -> list[int]:
        return sorted(range(self.size) - self._read(roll).keys())

    def _set(self, key: str, value: str | bytes) -> None:
        self.store.set(key, value)  # type: ignore[arg-type]
        self._keys.append(key)

    def clear_store(self, connection: _C.Connection) -> None:
        """Ends the set-up. Afterwards rank 0 may take the store away by exiting."""
        self.synchronize(connection)
        with contextlib.suppress(RuntimeError):  # Not every kind of store can delete.
            for key in self._keys:
                self.store.delete_key(key)
        self.synchronize(connection)

    def synchronize(self, connection: _C.Connection) -> None:
        try:
            connection.synchronize(self.timeout)
        except RuntimeError as error:
            raise self.error(str(error)) from None

    def _poll(
        self, done: Callable[[], bool], late: Callable[[], list[int]], needs_all: bool = True
    ) -> None:
        """Polls until done(). A store's own wait would miss Ctrl-C, and ranks that have gone."""
        start, timeout = time.monotonic(), self.timeout.total_seconds()
        # The larger the group, the more each poll costs the store.
        shortest, longest = self.size * 2e-5, max(0.1, self.size * 1e-3)
        warns_at, next_inquiry, gone = self.warn_after, 0.5, None
        while not done():
            waited = time.monotonic() - start
            if waited > warns_at and (ranks := late()):
                warns_at, whom = math.inf, [self.label.global_ranks[rank] for rank in ranks]
                line = f'{self.doing} group "{self.name}" has waited {self.warn_after:g} s'
                _C.log_line(self.label.global_rank, f"{line} for {ranks_in_words(whom)}.")
            if waited > timeout and (ranks := late()) and not done():
                raise self.error(
                    f"reached the timeout of {timeout:g} s waiting for {ranks_in_words(ranks)}."
                )
            if needs_all and waited > next_inquiry:
                # Checked twice, since a rank may do its part and leave between two polls.
                before, gone = gone, self._first_departure(late())
                if gone and gone == before and not done():
                    raise self.error(f"it needs a rank that the default group has lost: {gone}")
                next_inquiry = waited + 5 * longest
            time.sleep(min(max(waited / 8, shortest), longest))

    def _first_departure(self, late: list[int]) -> str | None:
        """Asks the default group whether a late rank has gone. Over MPI each query is a message."""
        if not self.in_default_group:
            return None
        try:
            default = backend_of(_torch.default_group())
        except ValueError:
            return None
        ranks = self.global_ranks or range(self.size)
        return next(filter(None, (default.fate(ranks[rank]) for rank in late[:4])), None)

    def introduce(self, value: Any, host_id: str) -> list[Any]:
        """The first exchange, which also finds the hosts. Unequal `host_id`s divide one."""
        entries = self.exchange(
            [_hosts.identity(), host_id, _cores.claim(), _hosts.network(), value]
        )
        _cores.divide(entries[self.rank][2], [entry[2] for entry in entries])
        hosts: dict[tuple[str, str], list[int]] = {}
        for rank, (identity, stated, *_) in enumerate(entries):
            hosts.setdefault((identity, stated), []).append(rank)
        self.hosts = list(hosts.values())
        self.networks = [entry[3] for entry in entries]
        self.shares_loopback = len(set(self.networks)) == 1
        return [value for *_, value in entries]

    def apart(self, purpose: str) -> "Members":
        """The same ranks, for exchanges that do not disturb one that is under way."""
        other = copy.copy(self)
        other._prefix, other._round, other._keys = f"{self._prefix}/{purpose}", 0, []
        return other

    def store_for(self, purpose: str) -> Store:
        """A sub-store that is empty, provided that an exchange has run since the last call."""
        return PrefixStore(f"{self._prefix}/{self._round}/{purpose}", self.store)

    def error(self, problem: str) -> DistBackendError:
        return DistBackendError(f'densecoll: {self.doing} group "{self.name}": {problem}')

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON. Waits for them at most the group's timeout."""
        self.publish(value)
        return list(self.collect(range(self.size)).values())

    def publish(self, value: Any) -> None:
        """Starts an exchange with this rank's value, without waiting. collect() completes it."""
        self._write_entry({"value": value})

    def collect(self, ranks: Iterable[int]) -> dict[int, Any]:
        """Waits for the values that these ranks have published in the current exchange."""
        wanted, roll = sorted(ranks), self._key("roll")
        is_all = len(wanted) == self.size
        keys = [self._key("summary")] if is_all else [self._key(rank) for rank in wanted]

        def late() -> list[int]:
            """If all have signed, the last has yet to write the summary."""
            signed = self._read(roll)
            return [rank for rank in wanted if rank not in signed] or [*signed][-1:]

        self._poll(lambda: self.store.check(keys), late)
        found = self.store.multi_get(keys)
        entries = zlib.decompress(found[0]).splitlines() if is_all else found
        values = {}
        for rank, entry in zip(wanted, map(json.loads, entries), strict=True):
            if "error" in entry:
                raise self.error(f"rank {rank} failed: {entry['error']}")
            values[rank] = entry["value"]
        return values

    def decide(self, topic: str, proposal: str) -> str:
        """The first proposal that any rank has made."""
        return self.store.compare_set(f"{self._prefix}/{topic}", "", proposal).decode()

    def has_decided(self, topic: str) -> bool:
        return self.store.check([f"{self._prefix}/{topic}"])

    def published_ranks(self, at_least: int = 0) -> list[int]:
        """The ranks that have published a value, once there are `at_least` of them."""
        roll = self._key("roll")
        # A rank that has gone does not matter, while any other may still come.
        self._poll(
            lambda: len(self._read(roll)) >= at_least, lambda: self._absent(roll), needs_all=False
        )
        return [*self._read(roll)]

    def _key(self, name: int | str) -> str:
        return f"{self._prefix}/{self._round}/{name}"

    @contextlib.contextmanager
    def attempt(self) -> Iterator[list[Any]]:
        """For a local step of a transport's set-up. If it fails anywhere, all raise Unavailable.

        Yields a list, in which the step may fill this rank's place. The others are filled after it.
        """
        results, failure = [None] * self.size, None
        with self.sharing_errors():
            try:
                yield results
            except (OSError, RuntimeError) as error:
                failure = str(error).removeprefix("densecoll: ").rstrip(".")
        for rank, (result, theirs) in enumerate(self.exchange([results[self.rank], failure])):
            if theirs is not None:
                raise Unavailable(f"rank {rank} failed: {theirs}")
            results[rank] = result

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Publishes an error in place of this rank's next value, so that all ranks raise."""
        try:
            yield
        except Exception as error:
            self._write_entry({"error": str(error)})
            raise

    def _write_entry(self, entry: dict[str, Any]) -> None:
        """The last rank to write reads all entries, and leaves the others one summary."""
        self._round += 1
        self._set(self._key(self.rank), json.dumps(entry))
        self._sign(self._key("roll"))
        if self.store.add(count := self._key("count"), 1) == self.size:
            entries = self.store.multi_get([self._key(rank) for rank in range(self.size)])
            self._set(self._key("summary"), zlib.compress(b"\n".join(entries)))
            self._keys.append(count)
