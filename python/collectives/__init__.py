"""densecoll: a torch.distributed backend that is right for any tensor layout.

Programs need not import this package: `init_process_group(backend="densecoll")` is enough.
"""

from _densecoll_autoload import register as _register
from collectives._info import Info, Route, info
from collectives._settings import Options

__all__ = ["Info", "Options", "Route", "info"]

_register()  # For when torch's autoloading is turned off.
