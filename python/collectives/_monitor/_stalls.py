"""The stall warning of a group, and the flight recorder's dumps of a stalled job.

A rank that waits in a collective may be waiting for a rank that is waiting too. So each rank that
has waited for some seconds says so in the group's store, and the warning names the others.
"""

import contextlib
import math
import threading
import time
import weakref
from typing import Any

from torch.distributed import Store

from collectives._bootstrap._members import Members, ranks_in_words
from collectives._extension import _C
from collectives._monitor import _flight_recorder, _watchdog
from collectives._process import state

_LONGEST_PERIOD_S = 1.0
_LONGEST_UNANNOUNCED_S = 5.0
_STORE_PATIENCE_S = 2.0
_DUMP_REQUESTS = "dump requests"


class _StoreClient:
    """Calls a store, whose host may be the very rank that is stuck or gone.

    A TCPStore's call cannot be given up, so each is made on a thread that can be left behind.
    """

    def __init__(self, store: Store) -> None:
        self._programs = store
        # A TCPStore's client serves one call at a time, and the program may be stuck in one.
        self._own: Store | None = None
        self._thread: threading.Thread | None = None

    def ask(self, method: str, *arguments: Any) -> Any:
        """None if the store fails, is slow, or has not answered the last question yet."""
        if self._thread and self._thread.is_alive():
            return None
        answers = []

        def run() -> None:
            with contextlib.suppress(Exception):
                self._own = self._own or self._programs.clone()  # type: ignore[attr-defined]
                answers.append(getattr(self._own, method)(*arguments))

        self._thread = threading.Thread(target=run, name="densecoll-store", daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()
            self._thread.join(_STORE_PATIENCE_S)
        return answers[0] if answers else None


def watch(backend: _C.Backend, members: Members) -> None:
    if members.warn_after == math.inf and not _flight_recorder.dump_prefix():
        return
    store = _StoreClient(members.store_for("waits"))
    # A group's store must close with the group, since a new one may need its port.
    state.watched_stores.append(weakref.ref(store, state.watched_stores.remove))
    members.watch = _watch(backend.watch(), members.label, store, members.warn_after)
    _watchdog.add(members.watch)


def _watch(
    group: _C.Watch, label: _C.GroupLabel, store: _StoreClient, warn_after: float
) -> _watchdog.Watch:
    began: dict[str, float] = {}  # When each wait was first seen, by its key.
    announced, warned, dumped, dumps = set[str](), set[str](), set[str](), 0
    while seen := group.look():
        (timeout, waits), now = seen, time.monotonic()
        # A dump is written well before the timeout, while all ranks still run.
        wants_dumps = _flight_recorder.dump_prefix()
        dump_after = min(warn_after, timeout.total_seconds() / 2) if wants_dumps else math.inf
        began = {wait.key: began.get(wait.key, now) for wait in waits}
        for ended in announced.difference(began):
            store.ask("delete_key", ended)
        for keys in announced, warned, dumped:
            keys.intersection_update(began)
        for wait in waits:
            key, waited = wait.key, now - began[wait.key]
            is_long = wait.is_collective and waited >= min(warn_after / 4, _LONGEST_UNANNOUNCED_S)
            if is_long and key not in announced:
                announced.add(key)
                store.ask("append", key, f"{label.rank} ")
            if waited >= warn_after and key not in warned:
                warned.add(key)
                whom = _blame(store, label, key) if wait.is_collective else ""
                _C.log_line(label.global_rank, f"{wait.subject} has waited {warn_after:g} s{whom}.")
            if waited >= dump_after and key not in dumped:
                dumped.add(key)
                if _oldest_store().ask("add", _DUMP_REQUESTS, 1) is None:
                    _flight_recorder.write_dump(label.global_rank)
        # A rank that is stuck outside densecoll must dump too, and learns that from the store.
        polls = wants_dumps and store is _oldest_store()
        if polls and (requests := store.ask("add", _DUMP_REQUESTS, 0) or 0) > dumps:
            dumps = requests
            _flight_recorder.write_dump(label.global_rank)
        yield max(min(_LONGEST_PERIOD_S, warn_after / 8, dump_after / 8), 0.01)


def _oldest_store() -> Any:
    """That of the default group, which all ranks share."""
    return next(filter(None, (store() for store in state.watched_stores)))


def _blame(store: _StoreClient, label: _C.GroupLabel, key: str) -> str:
    # Another rank deletes the key when its own wait ends, and get() would then block.
    present = store.ask("check", [key]) and store.ask("get", key)
    if not present:
        return ", and the store does not say for which ranks"
    waiting = set(map(int, present.split()))
    absent = [each for rank, each in enumerate(label.global_ranks) if rank not in waiting]
    return f" for {ranks_in_words(absent)}" if absent else ", although all ranks have arrived"
