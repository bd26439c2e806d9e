"""densecoll: a torch.distributed backend that is right for any tensor layout.

`init_process_group(backend="densecoll")` needs no import. This package adds collectives along any
dimension, the pack kernels and groups from mpi4py. Its modules `fsdp`, `ddp` and `dtensor` are for
training.
"""

import importlib
from types import ModuleType

from _densecoll_autoload import register as _register
from collectives._api._functional import all_gather, all_reduce, all_to_all, reduce_scatter
from collectives._api._halo import halo_exchange
from collectives._api._info import Info, Route, info
from collectives._api._mpi4py import from_mpi4py
from collectives._api._mpi4py import share_library as _share_library
from collectives._api._packing import pack, unpack
from collectives._api._pending import Pending
from collectives._api._replace import replace
from collectives._settings import Options

__version__ = "0.2.0.dev0"
__all__ = [
    "Info",
    "Options",
    "Pending",
    "Route",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "from_mpi4py",
    "halo_exchange",
    "info",
    "pack",
    "reduce_scatter",
    "replace",
    "unpack",
]

_register()  # For when torch's autoloading is turned off.
_share_library()


def __getattr__(name: str) -> ModuleType:
    if name in ("ddp", "dtensor", "fsdp"):  # DTensor takes a second to import.
        return importlib.import_module(f"collectives.{name}")
    raise AttributeError(f"module 'collectives' has no attribute {name!r}")
