"""The stall warning. One thread looks at what each group is waiting for, so calls pay nothing.

A rank that waits in a collective may be waiting for a rank that is waiting too. So each rank that
has waited for some seconds says so in the group's store, and the warning names the others.
"""

import contextlib
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.distributed import Store

from collectives._bootstrap._members import Members, ranks_in_words
from collectives._extension import _C
from collectives._monitor import _flight_recorder

_T = TypeVar("_T")

_LONGEST_PERIOD_S = 1.0
_LONGEST_UNANNOUNCED_S = 5.0
_STORE_PATIENCE_S = 2.0
_DUMP_REQUESTS = "dump requests"


class _StoreClient:
    """Calls a store, whose host may be the very rank that is stuck or gone."""

    def __init__(self, store: Store) -> None:
        self._programs = store
        # A TCPStore's client serves one call at a time, and the program may be stuck in one.
        self._own: Store | None = None
        self._thread: threading.Thread | None = None

    def ask(self, question: Callable[[Any], _T]) -> _T | None:
        """None if the store fails, is slow, or has not answered the last question yet."""
        if self._thread and self._thread.is_alive():
            return None
        answers: list[_T] = []

        def run() -> None:
            with contextlib.suppress(Exception):
                self._own = self._own or self._programs.clone()  # type: ignore[attr-defined]
                answers.append(question(self._own))

        self._thread = threading.Thread(target=run, name="densecoll-store", daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()
            self._thread.join(_STORE_PATIENCE_S)
        return answers[0] if answers else None


@dataclass
class _Wait:
    began: float
    is_announced: bool = False
    is_dumped: bool = False
    is_reported: bool = False


@dataclass(eq=False)
class Watched:
    """A group, as the thread sees it. The group's backend owns it."""

    label: _C.GroupLabel
    store: _StoreClient
    warn_after: float
    watch: _C.Watch
    timeout: float = 0
    dump_requests: int = 0
    waits: dict[str, _Wait] = field(default_factory=dict)

    @property
    def dump_after(self) -> float:
        """A dump is written well before the timeout, while all ranks still run."""
        return (
            min(self.warn_after, self.timeout / 2)
            if _flight_recorder.dump_prefix()
            else float("inf")
        )

    @property
    def patience(self) -> float:
        return min(self.warn_after, self.dump_after)

    def look(self, default: "Watched") -> bool:
        """Returns whether the group is still in use."""
        seen = self.watch.look()
        if not seen:
            return False
        self.timeout, now = seen[0].total_seconds(), time.monotonic()
        for key in self.waits.keys() - {wait.key for wait in seen[1]}:
            if self.waits.pop(key).is_announced:
                self.store.ask(operator.methodcaller("delete_key", key))
        for wait in seen[1]:
            self._follow(wait, self.waits.setdefault(wait.key, _Wait(now)), now, default)
        return True

    def _follow(self, wait: _C.Wait, state: _Wait, now: float, default: "Watched") -> None:
        waited = now - state.began
        announces_after = min(self.warn_after / 4, _LONGEST_UNANNOUNCED_S)
        if wait.is_collective and waited >= announces_after and not state.is_announced:
            state.is_announced = True
            self.store.ask(lambda store: store.append(wait.key, f"{self.label.rank} "))
        if waited >= self.warn_after and not state.is_reported:
            state.is_reported = True
            whom = self._blame(wait.key) if wait.is_collective else ""
            _C.log_line(
                self.label.global_rank, f"{wait.subject} has waited {self.warn_after:g} s{whom}."
            )
        if waited >= self.dump_after and not state.is_dumped:
            state.is_dumped = True
            if default.store.ask(lambda store: store.add(_DUMP_REQUESTS, 1)) is None:
                default.dump()

    def _blame(self, key: str) -> str:
        # Another rank deletes the key when its own wait ends, and get() would then block.
        present = self.store.ask(lambda store: store.check([key]) and store.get(key))
        if not present:
            return ", and the store does not say for which ranks"
        waiting = set(map(int, present.split()))
        absent = [each for rank, each in enumerate(self.label.global_ranks) if rank not in waiting]
        return f" for {ranks_in_words(absent)}" if absent else ", although all ranks have arrived"

    def dump_if_requested(self) -> None:
        """A rank that is stuck outside densecoll must dump too, and learns that from the store."""
        requests = self.store.ask(lambda store: store.add(_DUMP_REQUESTS, 0)) or 0
        if requests > self.dump_requests:
            self.dump_requests = requests
            self.dump()

    def dump(self) -> None:
        if prefix := _flight_recorder.dump_prefix():
            _flight_recorder.write_dump(prefix, self.label.global_rank)


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A group's store must close with the group, since a new one may need its port.
        self._groups: list[weakref.ref[Watched]] = []
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, group: Watched) -> None:
        with self._lock:
            self._groups.append(weakref.ref(group))
            self._changed.set()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="densecoll-stall", daemon=True)
                with contextlib.suppress(RuntimeError):  # The group works without the warning.
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        with self._lock:
            self._groups.clear()
            self._changed.set()
            thread = self._thread
        if thread:
            thread.join(_STORE_PATIENCE_S)

    def _run(self) -> None:
        while period := self._look_at_all():
            self._changed.wait(period)

    def _look_at_all(self) -> float | None:
        """Returns the time until the next look, or None when there is no group left."""
        with self._lock:
            self._changed.clear()
            groups = [group for each in self._groups if (group := each())]
            self._groups = [weakref.ref(group) for group in groups]
            if not groups:
                self._thread = None
                return None
        ended = [group for group in groups if not group.look(groups[0])]
        with self._lock:
            self._groups = [each for each in self._groups if each() not in ended]
        if groups[0] not in ended and _flight_recorder.dump_prefix():
            groups[0].dump_if_requested()
        return max(min(_LONGEST_PERIOD_S, *(group.patience / 8 for group in groups)), 0.01)


_watchdog = _Watchdog()
os.register_at_fork(after_in_child=_watchdog.__init__)  # type: ignore[misc]


def watch(backend: _C.Backend, members: Members) -> None:
    if members.warn_after == float("inf") and not _flight_recorder.dump_prefix():
        return
    store = _StoreClient(members.store_for("waits"))
    members.watched = Watched(members.label, store, members.warn_after, backend.watch())
    _watchdog.add(members.watched)


def stop() -> None:
    """A thread that is inside the extension must not outlive the interpreter."""
    _watchdog.stop()
