"""The mock GPU keeps the rules on which the other tests rely, and reports a breach of them."""

import contextlib
import ctypes
import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist

import collectives
from support import device, launch
from support.device import here, mock
from support.pool import eventually
from support.tensors import ramp

pytestmark = [pytest.mark.mock, pytest.mark.pools("nccl")]
LIBRARY = ctypes.CDLL(None)
NCCL_TYPES = {torch.uint8: 1, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
SUM = 0
MIB = 1 << 20


def on_this_gpu(rank, size, scenario, *arguments):
    with torch.cuda.device(here()):
        scenario(rank, size, *arguments)


def address(tensor):
    return c_void_p(tensor.data_ptr())


def tensor_at(pointer, count):
    storage = torch._C._construct_storage_from_data_pointer(pointer.value, here(), count)
    return torch.empty(0, dtype=torch.uint8, device=here()).set_(storage)


def allocate(count):
    pointer = c_void_p()
    assert LIBRARY.cudaMalloc(byref(pointer), c_size_t(count)) == 0
    return pointer


def is_pending(future):
    """A call that wrongly returns has had some time to do so."""
    return bool(wait([future], 0.1).not_done)


# ---- Memory and streams


def host_cannot_read_the_device(rank, size):
    on_device = ramp(rank, 8).to(here())
    with open(os.memfd_create("copy"), "wb", buffering=0) as file, pytest.raises(OSError) as raised:
        file.write((ctypes.c_char * 32).from_address(on_device.data_ptr()))
    assert raised.value.errno == errno.EFAULT


def missing_stream_wait_is_a_race(rank, size):
    def faults():
        source, copy = torch.ones(64, device=here()), torch.empty(64, device=here())
        written = torch.cuda.current_stream().record_event()
        with device.on_stream():
            torch.cuda.current_stream().wait_event(written)
            copy.copy_(source)
        torch.cuda.synchronize()
        return mock.take_faults()

    assert faults() == []
    with mock.ignoring("cudaStreamWaitEvent"):
        (fault,) = faults()
    assert fault.startswith("race between") and "memcpy" in fault and "fill_" in fault


def kernel_out_of_bounds_is_a_fault(rank, size):
    collectives.pack(tensor_at(pointer := allocate(1024), 2048)[::2])
    (fault,) = mock.take_faults()
    assert fault.startswith("an access outside any allocation")
    assert LIBRARY.cudaFree(pointer) == 0


def hold_stalls_the_stream_and_not_the_host(rank, size):
    memory = torch.zeros(16, device=here())
    with device.stalled():
        device.produce_slowly(memory)
        event = torch.cuda.current_stream().record_event()
        assert mock.take_faults() == [] and not event.query()
        with mock.ignoring("cudaEventQuery"):
            assert event.query()
        with pytest.raises(NotImplementedError, match="held"):
            memory.add_(1)
    eventually(event.query)


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def ipc_exports_one_allocation(rank, size):
    first, second = allocate(2 * MIB), allocate(2 * MIB)
    assert second.value == first.value + 2 * MIB
    tensor_at(first, 2 * MIB).copy_(ramp(rank, 2 * MIB, dtype=torch.uint8))
    torch.cuda.synchronize()
    handle = IpcHandle()
    assert LIBRARY.cudaIpcGetMemHandle(byref(handle), first) == 0
    dist.all_gather_object(handles := [None] * size, bytes(handle))
    theirs, mapped = IpcHandle.from_buffer_copy(handles[rank - 1]), c_void_p()
    assert LIBRARY.cudaIpcOpenMemHandle(byref(mapped), theirs, 1) == 0
    want = ramp((rank - 1) % size, 2 * MIB, dtype=torch.uint8)
    assert torch.equal(tensor_at(mapped, 2 * MIB).cpu(), want)
    tensor_at(mapped, 4 * MIB)[-1:].zero_()
    assert mock.take_faults() == ["aten fill_ writes outside any allocation"]
    assert LIBRARY.cudaIpcCloseMemHandle(mapped) == 0
    dist.barrier()
    assert LIBRARY.cudaFree(first) == LIBRARY.cudaFree(second) == 0


def ipc_refuses_an_expandable_segment(rank, size):
    with device.expandable_segments(True), device.on_stream():
        tensor = torch.empty(256 * MIB, dtype=torch.uint8, device=here())
    assert LIBRARY.cudaIpcGetMemHandle(byref(IpcHandle()), address(tensor)) != 0
    LIBRARY.cudaGetLastError()
    del tensor
    torch.cuda.empty_cache()


# ---- NCCL, called directly


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def shared_id():
    own = UniqueId()
    assert LIBRARY.ncclGetUniqueId(byref(own)) == 0
    dist.all_gather_object(ids := [None] * dist.get_world_size(), bytes(own))
    return UniqueId.from_buffer_copy(ids[0])


def connect(unique):
    rank, size, comm = dist.get_rank(), dist.get_world_size(), c_void_p()
    with torch.cuda.device(here()):
        assert LIBRARY.ncclCommInitRank(byref(comm), size, unique, rank) == 0
    return comm


def call(name, comm, tensors, count, *more):
    dtype, stream = NCCL_TYPES[tensors[0].dtype], c_void_p(torch.cuda.current_stream().cuda_stream)
    function = getattr(LIBRARY, f"nccl{name}")
    assert function(*map(address, tensors), c_size_t(count), dtype, *more, comm, stream) == 0


@contextlib.contextmanager
def communicator():
    """One that has made its first collective."""
    comm, one = connect(shared_id()), torch.ones(1, device=here())
    call("AllReduce", comm, [one, one], 1, SUM)
    assert one.item() == dist.get_world_size()
    mock.take_nccl_calls()
    yield comm
    assert LIBRARY.ncclCommDestroy(comm) == 0


def making_a_communicator_waits_for_all_ranks(rank, size):
    unique, before = shared_id(), mock.counts()["ncclCommInitRankConfig"]
    with ThreadPoolExecutor() as threads:
        if rank > 0:
            made = threads.submit(connect, unique)
            eventually(lambda: mock.counts()["ncclCommInitRankConfig"] > before)
            assert is_pending(made)
        dist.all_gather_object([None] * size, None)
        assert LIBRARY.ncclCommDestroy(made.result() if rank else connect(unique)) == 0


def sums_round_at_each_step_from_the_last_rank(rank, size):
    """A 1 that is added to the large number is lost."""
    with communicator() as comm:
        for dtype, large in (torch.float16, 2048), (torch.bfloat16, 256):
            terms = [[large, 1], [1, 1], [1, large], [0, 0]][min(rank, 3)]
            total = torch.tensor(terms, dtype=dtype).to(here())
            call("AllReduce", comm, [total, total], 2, SUM)
            assert total.tolist() == [large + 2, large]


def all_to_all_matches_messages_of_equal_bytes(rank, size):
    source, output = ramp(rank, size, 6).to(here()), torch.zeros(size, 6, device=here())
    with communicator() as comm:
        if rank == 0:
            call("AlltoAll", comm, [source, output], 6)
            (made,) = mock.take_nccl_calls()
            assert made[:5] == ("AlltoAll", 6, torch.float32, 24, None)
        else:
            LIBRARY.ncclGroupStart()
            for peer in range(size):
                call("Send", comm, [source[peer].view(torch.uint8)], 24, peer)
                call("Recv", comm, [output[peer].view(torch.uint8)], 24, peer)
            assert LIBRARY.ncclGroupEnd() == 0
            made = mock.take_nccl_calls()
            assert len(made) == 2 * size and len({each.launch for each in made}) == 1
    assert torch.equal(output.cpu(), torch.stack([ramp(r, size, 6)[rank] for r in range(size)]))


def overlap_that_is_not_in_place_is_a_fault(rank, size):
    whole = torch.zeros(size, 4, device=here())
    with communicator() as comm:
        call("AllGather", comm, [whole[rank], whole], 4)
        assert mock.take_faults() == []
        call("AllGather", comm, [whole[rank - 1], whole], 4)
    assert mock.take_faults() == ["ncclAllGather of buffers that overlap, and are not in place"]


def mismatched_calls_run_until_all_are_aborted(rank, size):
    """The first abort ends its own kernel, and then waits for the other communicator's."""
    with communicator() as first, communicator() as second, ThreadPoolExecutor() as threads:
        tensors, ends = torch.zeros(2, size, device=here()), []
        torch.cuda.synchronize()
        for comm, tensor in zip((first, second), tensors, strict=True):
            with device.on_stream():
                call("AllReduce", comm, [tensor, tensor], 1 + rank, SUM)
                ends.append(torch.cuda.current_stream().record_event())
        assert mock.take_faults() == [] and not any(end.query() for end in ends)
        aborted = threads.submit(LIBRARY.ncclCommAbort, first)
        eventually(ends[0].query)
        assert is_pending(aborted) and not ends[1].query()
        assert LIBRARY.ncclCommAbort(second) == aborted.result() == 0
        torch.cuda.synchronize()


def only_the_newest_communicator_fails(rank, size):
    def error_of(comm):
        error = ctypes.c_int()
        assert LIBRARY.ncclCommGetAsyncError(comm, byref(error)) == 0
        return error.value

    with communicator() as older, communicator() as newer:
        mock.fail_nccl(newest_only=True)
        assert (error_of(older), error_of(newer)) == (0, 6)  # The second is ncclRemoteError.


@pytest.mark.parametrize(
    "scenario",
    [
        host_cannot_read_the_device,
        missing_stream_wait_is_a_race,
        kernel_out_of_bounds_is_a_fault,
        hold_stalls_the_stream_and_not_the_host,
        ipc_exports_one_allocation,
        ipc_refuses_an_expandable_segment,
        making_a_communicator_waits_for_all_ranks,
        pytest.param(sums_round_at_each_step_from_the_last_rank, marks=pytest.mark.min_ranks(3)),
        all_to_all_matches_messages_of_equal_bytes,
        overlap_that_is_not_in_place_is_a_fault,
        mismatched_calls_run_until_all_are_aborted,
        only_the_newest_communicator_fails,
    ],
)
def test_rule(peers, scenario):
    peers.run(on_this_gpu, scenario)


# ---- A process of its own


def forgets_its_device():
    device.install()
    collectives.pack(torch.empty(4, 6, device=here()).t())
    assert mock.counts()["lazy loads"] == 1, "no group has loaded the kernels"
    torch.cuda.synchronize()


def test_a_fault_fails_the_run_script(device_env):
    command = [launch.TESTS / "mockgpu" / "run", sys.executable, *launch.job(forgets_its_device)]
    ended = launch.run(command, {**device_env, "CUDA_VISIBLE_DEVICES": "0,1"})
    assert ended.status == 1 and "Traceback" not in ended.output, ended.output
    assert "there were faults:\na context on device 0" in ended.output
