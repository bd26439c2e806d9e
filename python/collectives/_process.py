"""What this process has to look after beside its groups. A forked child inherits none of it."""

import ctypes
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.distributed import Store

if TYPE_CHECKING:
    from collectives._extension import _C


class _State:
    def __init__(self) -> None:
        # For _monitor/_watchdog.py. The lock guards the watches and the thread.
        self.lock = threading.Lock()
        self.watches = weakref.WeakKeyDictionary[Iterator[float], float]()  # When each is due.
        self.watchdog: threading.Thread | None = None
        self.watches_changed = threading.Event()
        self.watched_stores: list[weakref.ref[Any]] = []  # Those of the groups, oldest first.
        # For _bootstrap/_shutdown.py.
        self.has_made_a_group = False
        self.mpi: _C.Mpi | None = None  # Once it runs, in a job of several ranks.
        self.pmi_port: tuple[socket.socket, int] | None = None  # With the rank, under -pmi-port.
        self.groups_of_others: list[Store] = []  # Of subgroups that rank 0 hosts and is not in.


state = _State()
os.register_at_fork(after_in_child=state.__init__)  # type: ignore[misc]


def keep_forever(thing: object) -> None:
    """Leaks an object, so that neither the end of Python nor a forked child destroys it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
