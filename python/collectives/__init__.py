"""densecoll: a torch.distributed backend that is right for any tensor layout.

`init_process_group(backend="densecoll")` needs no import. This package adds collectives along any
dimension, the pack kernels and groups from mpi4py. Its modules `fsdp`, `ddp` and `dtensor` are for
training.
"""

import importlib
import os
from types import ModuleType
from typing import Any

import _densecoll_autoload
from collectives._api._functional import all_gather, all_reduce, all_to_all, reduce_scatter
from collectives._api._halo import halo_exchange
from collectives._api._info import Info, Route, info
from collectives._api._mpi4py import from_mpi4py
from collectives._api._mpi4py import share_library as _share_library
from collectives._api._packing import pack, unpack
from collectives._api._pending import Pending
from collectives._bootstrap import _rendezvous, _replace, _shutdown
from collectives._bootstrap._replace import replace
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


def _create_backend(group: Any, options: Any) -> Any:
    from collectives._bootstrap._group import create_backend  # This loads the extension.

    return create_backend(group, options)


_share_library()
if "PMI_PORT" in os.environ:  # Asking that port for the job's size is speaking to Hydra.
    _shutdown.wrap_os_exit()
if _backends := _densecoll_autoload.plug_in(
    _densecoll_autoload.Package(
        _create_backend, _rendezvous.rendezvous, _replace.is_densecoll, _shutdown.before_exit
    )
):
    _replace.follow_variable(_backends)


def __getattr__(name: str) -> ModuleType:
    if name in ("ddp", "dtensor", "fsdp"):  # DTensor takes a second to import.
        return importlib.import_module(f"collectives.{name}")
    raise AttributeError(f"module 'collectives' has no attribute {name!r}")
