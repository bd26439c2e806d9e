"""The ranks of a group that is being made, and how they talk before they have a transport."""

import contextlib
import copy
import itertools
import json
import math
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import DistBackendError, PrefixStore, Store

from _densecoll_torch_versions import argument_of_new_group
from collectives import _settings
from collectives._api._info import backend_of
from collectives._bootstrap import _cores, _hosts
from collectives._extension import _C

# How many ranks' keys a waiting rank looks for at a time, so that the store's work stays linear.
_SAMPLE = 8
_NEEDS_DEPARTED = "it needs a rank that the default group has lost: "


class Unavailable(Exception):
    """A transport cannot work. All ranks raise it alike, with a reason that can follow "since"."""

    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected  # Normal for this kind of job, and so no cause for a warning.


@dataclass(frozen=True)
class Connected:
    connection: _C.Connection
    detail: str = ""


def ranks_in_words(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
    return f"rank{'s' if len(ranks) > 1 else ''} {shown}"


def root_of(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def _is_default_or_subgroup(group: Any) -> bool:
    """Whether the group is this process's default group, or is made of ranks of that."""
    if not dist.is_initialized():
        return True
    ranks, default_store = group.global_ranks_in_group, dist.distributed_c10d._get_default_store()
    return bool(ranks) and root_of(group.store) is root_of(default_store)


class Members:
    """The ranks of a group, as they exchange JSON values through its store."""

    def __init__(self, group: Any, options: object = None, parent: "Members | None" = None) -> None:
        """`group` is what torch gives a backend's constructor. A split group has a `parent`."""
        self.rank: int = group.group_rank
        self.size: int = group.group_size
        description = argument_of_new_group("group_desc") or "undefined"
        self.name: str = group.group_id if description == "undefined" else description
        self.timeout: timedelta = group.timeout
        self.store: Store = group.store
        self.global_ranks: list[int] = group.global_ranks_in_group
        ranks = self.global_ranks if len(self.global_ranks) == self.size else range(self.size)
        self.label = _C.GroupLabel(self.name, group.group_id, description, list(ranks), self.rank)
        self.warn_after: float = _settings.value_or_default(options, "warn_after")
        self.watched: object = None  # The stall warning's state, which lives as long as the group.
        # Whether global_ranks are ranks of this process's default group. The members of a side
        # group, which has a store of its own, may each have a different default group.
        self._in_default_group: bool = (
            parent._in_default_group if parent else _is_default_or_subgroup(group)
        )
        self.doing = "creating"  # What errors say was happening to the group.
        self._keys: list[str] = []  # The store keys that this rank must delete.
        self._prefix = f"densecoll/{self._agree_on_prefix()}"
        self._round = 0
        self.hosts = [list(range(self.size))]  # The ranks of each host.
        self.networks = [""] * self.size  # Equal for ranks that share a loopback interface.
        self.shares_loopback = True

    @staticmethod
    def of(store: Store, rank: int, size: int, name: str, timeout: timedelta) -> "Members":
        """Ranks that share a store, and are no group of torch's."""
        group = {"group_rank": rank, "group_size": size, "group_id": name, "timeout": timeout}
        return Members(SimpleNamespace(store=store, global_ranks_in_group=[], **group))

    def _agree_on_prefix(self) -> str:
        """Returns a fresh prefix for this group's keys, which rank 0 picks and tells each rank.

        A store can outlive a group, and under torchrun even its processes, so old keys cannot be
        trusted. Each rank posts a random nonce, reads the prefix from a key that is named after
        that nonce, and acknowledges it.
        """
        membership = zlib.crc32(repr((self.size, self.global_ranks)).encode())
        requests = {rank: f"densecoll/{membership}/hello/{rank}" for rank in range(self.size)}
        nonce = secrets.token_hex(8)
        self._set(requests[self.rank], nonce)
        if self.rank > 0:
            welcome = f"densecoll/welcome/{nonce}"
            self._poll(lambda: self.store.check([welcome]), requests, otherwise=[0], samples=True)
            name = self.store.get(welcome).decode()
            self._set(f"densecoll/{name}/here/{self.rank}", "1")
            return name
        self._await(requests)
        acks = {rank: f"densecoll/{nonce}/here/{rank}" for rank in range(1, self.size)}
        answered = {nonce}

        def all_have_acked() -> bool:
            if not acks or self.store.check([*acks.values()]):
                return True
            nonces = self.store.multi_get([requests[rank] for rank in acks])
            for ack, theirs in zip(acks.values(), map(bytes.decode, nonces), strict=True):
                if theirs not in answered and not self.store.check([ack]):
                    self._set(f"densecoll/welcome/{theirs}", nonce)
                    answered.add(theirs)
            return False

        self._poll(all_have_acked, acks)
        return nonce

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

    def _absent(self, keys: Mapping[int, str]) -> list[int]:
        return [rank for rank, key in keys.items() if not self.store.check([key])]

    def _await(self, keys: Mapping[int, str]) -> None:
        self._poll(lambda: self.store.check([*keys.values()]), keys)

    def _poll(
        self,
        done: Callable[[], bool],
        keys: Mapping[int, str],
        *,
        otherwise: Iterable[int] = (),
        samples: bool = False,
        needs_all: bool = True,
    ) -> None:
        """Polls until done(). A store's own wait would miss Ctrl-C, and ranks that have gone.

        The late ranks are those whose `keys` are absent, or `otherwise` those. With `samples`,
        only a few keys at a time are looked for, until the timeout.
        """
        start, timeout = time.monotonic(), self.timeout.total_seconds()
        # The larger the group, the more each poll costs the store.
        shortest, longest = self.size * 2e-5, max(0.1, self.size * 1e-3)
        next_inquiry, gone, suspects, in_turn = 0.5, None, keys, itertools.cycle(keys.items())
        warns_at = self.warn_after
        while not done():
            waited = time.monotonic() - start
            if waited > warns_at:
                warns_at = math.inf
                # In a large group only one rank asks the store for every key.
                asks_all = not samples or self.size <= _SAMPLE**2
                self._warn((self._absent(keys) if asks_all else []) or [*otherwise])
            if waited > timeout and (late := self._absent(keys) or [*otherwise]) and not done():
                raise self.error(
                    f"reached the timeout of {timeout:g} s waiting for {ranks_in_words(late)}."
                )
            if needs_all and waited > next_inquiry:
                if samples and not gone:
                    suspects = dict(sorted(itertools.islice(in_turn, _SAMPLE)))
                # Checked twice, since a rank may do its part and leave between two polls.
                before, gone = gone, self._first_departure(self._absent(suspects) or [*otherwise])
                if gone and gone == before and not done():
                    raise self.error(f"{_NEEDS_DEPARTED}{gone}")
                next_inquiry = waited + 5 * longest
            time.sleep(min(max(waited / 8, shortest), longest))

    def _warn(self, late: list[int]) -> None:
        if ranks := [self.label.global_ranks[rank] for rank in late]:
            _C.log_line(
                self.label.global_rank,
                f'{self.doing} group "{self.name}" has waited {self.warn_after:g} s for '
                f"{ranks_in_words(ranks)}.",
            )

    def _first_departure(self, late: list[int]) -> str | None:
        """Asks the default group whether a late rank has gone. Over MPI each query is a message."""
        if not self._in_default_group:
            return None
        try:
            default = backend_of(dist.distributed_c10d._get_default_group())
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
        return self.collect_all()

    def publish(self, value: Any) -> None:
        """Starts an exchange with this rank's value, without waiting. A collect completes it."""
        self._write_entry({"value": value})

    def collect(self, ranks: Iterable[int]) -> dict[int, Any]:
        """Waits for the values that these ranks have published in the current exchange."""
        keys = self._keys_of(sorted(ranks))
        self._await(keys)
        return self._values(keys, self.store.multi_get([*keys.values()]))

    def collect_all(self) -> list[Any]:
        """Waits for all ranks' values. The first rank to ask reads them, and writes one summary."""
        keys, summary = self._keys_of(range(self.size)), self._key("summary")
        reader = int(self.store.compare_set(self._key("reader"), "", str(self.rank)))
        if reader == self.rank:
            self._keys.append(self._key("reader"))
            try:
                self._await(keys)
            except (DistBackendError, KeyboardInterrupt) as error:
                self.store.compare_set(self._key("reader"), str(self.rank), "")  # For a later call.
                if _NEEDS_DEPARTED in str(error):  # The others would be slow to find that rank.
                    self._set(summary, zlib.compress(json.dumps(str(error)).encode()))
                raise
            entries = [entry.decode() for entry in self.store.multi_get([*keys.values()])]
            self._set(summary, zlib.compress(json.dumps(entries).encode()))
        else:
            self._poll(lambda: self.store.check([summary]), keys, otherwise=[reader], samples=True)
            entries = json.loads(zlib.decompress(self.store.get(summary)))
            if isinstance(entries, str):
                raise DistBackendError(entries)
        return list(self._values(keys, entries).values())

    def _values(self, ranks: Iterable[int], entries: Iterable[str | bytes]) -> dict[int, Any]:
        values = {}
        for rank, entry in zip(ranks, map(json.loads, entries), strict=True):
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
        keys = self._keys_of(range(self.size))
        # A rank that has gone does not matter, while any other may still come.
        self._poll(lambda: self.size - len(self._absent(keys)) >= at_least, keys, needs_all=False)
        absent = self._absent(keys)
        return [rank for rank in range(self.size) if rank not in absent]

    def _key(self, name: int | str) -> str:
        return f"{self._prefix}/{self._round}/{name}"

    def _keys_of(self, ranks: Iterable[int]) -> dict[int, str]:
        return {rank: self._key(rank) for rank in ranks}

    def attempt(self, action: Callable[[], Any]) -> list[Any]:
        """Exchanges the results of a local action. If it fails anywhere, all raise Unavailable."""
        with self.sharing_errors():
            try:
                mine = {"result": action()}
            except (OSError, RuntimeError) as error:
                mine = {"failure": str(error).removeprefix("densecoll: ").rstrip(".")}
        entries = self.exchange(mine)
        for rank, entry in enumerate(entries):
            if "failure" in entry:
                raise Unavailable(f"rank {rank} failed: {entry['failure']}")
        return [entry["result"] for entry in entries]

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Publishes an error in place of this rank's next value, so that all ranks raise."""
        try:
            yield
        except Exception as error:
            self._write_entry({"error": str(error)})
            raise

    def _write_entry(self, entry: dict[str, Any]) -> None:
        self._round += 1
        self._set(self._key(self.rank), json.dumps(entry))
