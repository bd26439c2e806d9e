from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor, device, dtype
from torch.distributed import ProcessGroupGloo, ReduceOp, Store, Work

class Connection:
    @property
    def name(self) -> str: ...
    def synchronize(self, timeout: timedelta, /) -> None: ...

_Route = tuple[str, str, int, int, int]
_Sent = tuple[int, int, int]
_Cut = tuple[int, list[int]] | None

class Operation:
    all_gather: Operation
    all_to_all: Operation

class Reducing: ...

class BarrierGpu:
    never: BarrierGpu
    if_in_use: BarrierGpu
    always: BarrierGpu

class GroupLabel:
    def __init__(
        self, name: str, id: str, description: str, global_ranks: list[int], rank: int, /
    ) -> None: ...
    name: str
    id: str
    description: str
    global_ranks: list[int]
    rank: int
    global_rank: int

class Wait:
    key: str
    subject: str
    is_collective: bool

class Watch:
    def look(self) -> tuple[timedelta, list[Wait]] | None: ...

class Backend:
    def __init__(
        self,
        *,
        label: GroupLabel,
        connection: Connection,
        reason: str,
        hosts: list[list[int]],
        second: Connection | None,
        isa: str,
        cores: int,
        reducing: Reducing,
        assume: bool,
        logged: bool,
        may_use_nccl: bool,
        barrier_gpu: BarrierGpu,
        checks_calls: bool,
        timeout: timedelta,
        gpu: object,
        split: Callable[[Store | None, list[int], str, timedelta, object], Backend | None],
    ) -> None: ...
    def announce_refusal(self, operation: Operation, device: device, /) -> None: ...
    def connect(self, device: device | None, /, is_guess: bool) -> None: ...
    def watch(self) -> Watch: ...
    def fate(self, peer: int, /) -> str | None: ...
    def hosts(self) -> list[list[int]]: ...
    def sent_to_other_hosts(self) -> tuple[int, int] | None: ...
    def cpu_route(self) -> _Route: ...
    def gpu_route(self) -> _Route | None: ...

THREAD_SHORTAGE: str

class ThreadShortage(RuntimeError): ...

class Reads:
    @property
    def name(self) -> str: ...

class SegmentLayout:
    def __init__(self, ranks: int, workspace: int, group_size: int, /) -> None: ...

class Segment:
    def __init__(self, layout: SegmentLayout, descriptor: int = ..., /) -> None: ...
    @property
    def descriptor(self) -> int: ...

class ShmConnection(Connection):
    def __init__(
        self, segment: Segment, layout: SegmentLayout, rank: int, group_ranks: list[int], /
    ) -> None: ...
    def connect(self, wanted: Reads, isa: str, timeout: timedelta, /) -> Reads: ...

class Topology:
    def __init__(self, hosts: Sequence[Sequence[int]], /) -> None: ...

class ClusterConnection(Connection):
    def __init__(
        self, topology: Topology, local: Connection, network: Connection, workspace: int, /
    ) -> None: ...

class Mpi:
    @staticmethod
    def load(file: str, /) -> Mpi: ...
    @property
    def path(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def is_open_mpi(self) -> bool: ...
    @property
    def initialized(self) -> bool: ...
    @property
    def ours_to_finalize(self) -> bool: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def threaded(self) -> bool: ...
    def start(self, timeout: timedelta, /) -> None: ...
    def abort(self, cause: str, status: int, /) -> None: ...
    def watch(self, timeout: timedelta, doing: str, action: Callable[[], None], /) -> None: ...
    def finalize(self, timeout: timedelta, doing: str, /) -> None: ...
    def all_gather(self, text: str, timeout: timedelta, /) -> list[str]: ...
    def connect(
        self,
        parent: int,
        ranks: list[int],
        tag: int,
        threaded: bool,
        within_host: bool,
        workspace: int,
        timeout: timedelta,
        /,
    ) -> Connection: ...

class GlooEndpoint:
    def __init__(
        self, host: str, port: int, token: int, is_local: bool, interfaces: int, /
    ) -> None: ...

def has_spare_descriptors(count: int, /) -> bool: ...
def connect_gloo(
    prototype: ProcessGroupGloo,
    listener: int,
    rank: int,
    endpoints: list[GlooEndpoint],
    workspace: int,
    /,
) -> Connection: ...
def run_along(
    backend: Backend,
    operation: Operation,
    out: Tensor,
    x: Tensor,
    async_op: bool,
    /,
    split: _Cut = None,
    concat: _Cut = None,
    op: str = "SUM",
    factor: float = 1.0,
    half: dtype | None = None,
) -> Work | None: ...
def flight_records() -> tuple[list[dict[str, Any]], int]: ...
def log_line(global_rank: int, words: str, /) -> None: ...
def ranks_in_words(ranks: list[int], /) -> str: ...
def abort_on_failure(pmi: int, /) -> None: ...
def unlink_mpi_files() -> None: ...
def has_kernels(device: device, /) -> bool: ...
def cuda_launches() -> int: ...
def close_all_groups() -> None: ...
def exit_if_calls_differed() -> None: ...
def leave_python() -> None: ...
def cost_of(
    operation: Operation,
    like: Tensor,
    count: int,
    reducing: Reducing,
    root: int,
    topology: Topology,
    workspace: int,
    rank: int,
    /,
) -> tuple[str, _Sent, _Sent, _Sent]: ...
def instruction_sets() -> list[str]: ...
def pack(tensor: Tensor, flat: Tensor, isa: str, /, cores: int = 1) -> None: ...
def unpack(flat: Tensor, tensor: Tensor, isa: str, /, cores: int = 1) -> None: ...
def reduce(
    flats: list[Tensor], output: Tensor, op: ReduceOp, isa: str, /, cores: int = 1
) -> None: ...
