"""densecoll's entries in the flight recorder's dumps, and what torchfrtrace makes of them."""

import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.flight_recorder.components.utils import align_trace_from_beginning

import collectives
from collectives import Options
from collectives._extension import _C
from collectives._monitor import _flight_recorder
from support import launch, programs
from support.pool import eventually, group_with, reduces_by_nccl
from support.tensors import all_gather_flat, ramp
from support.threads import no_new_threads


def entries_of(group, trace):
    name = group.group_name
    return [e for e in trace["entries"] if e["process_group"][0].partition("/")[0] == name]


def recorded(rank, size):
    group = dist.new_group(group_desc="tp")
    dist.all_reduce(ramp(rank, 3, 5).t(), group=group)
    all_gather_flat(torch.empty(2 * size).half(), torch.ones(2).half(), group=group)
    with pytest.raises(dist.DistBackendError) if not reduces_by_nccl() else torch.no_grad():
        dist.broadcast(torch.ones(1 if reduces_by_nccl() else 1 + rank), 0, group)
    entries = entries_of(group, pickle.loads(c10d._dump_fr_trace()))
    assert len(entries_of(group, json.loads(c10d._dump_fr_trace_json()))) == len(entries)
    assert "entries" not in pickle.loads(c10d._dump_fr_trace(includeCollectives=False))
    active = entries_of(group, pickle.loads(c10d._dump_fr_trace(onlyActive=True)))
    assert active == []
    dist.destroy_process_group(group)
    keys = "profiling_name collective_seq_id input_sizes output_sizes input_dtypes state"
    return [tuple(entry[key] for key in keys.split()) for entry in entries]


@pytest.mark.pools("host", "staged", "nccl")
def test_every_transport_records_its_calls(peers):
    done = "scheduled" if peers.name == "nccl" else "completed"
    assert peers.run(recorded)[0] == [
        ("nccl:all_reduce", 1, [[5, 3]], [[5, 3]], ["Float"], done),
        ("nccl:all_gather", 2, [[2]], [[peers.size, 2]], ["Half"], done),
        ("nccl:broadcast", 3, [[1]], [[1]], ["Float"], "scheduled"),
    ]


def after_a_refusal(rank, size):
    group = dist.new_group()
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(4) if rank else torch.ones(1).expand(4), group=group)
    dist.all_reduce(torch.ones(4), group=group)
    entries = entries_of(group, pickle.loads(c10d._dump_fr_trace()))
    dist.destroy_process_group(group)
    return [(entry["collective_seq_id"], entry["retired"]) for entry in entries]


@pytest.mark.pools("shm")
def test_a_refused_call_is_recorded_and_retired_on_all_ranks(peers):
    assert peers.run(after_a_refusal) == [[(1, True), (2, True)]] * peers.size


def after_calls_without_a_thread(rank, size):
    group, x = dist.new_group(), torch.ones(4)
    calls = [
        lambda: dist.isend(x, 1, group),
        lambda: dist.all_reduce(x, group=group, async_op=True),
    ]
    for call in calls if rank == 0 else ():
        with no_new_threads(), pytest.raises(dist.DistBackendError, match="start a thread"):
            call()
    dist.all_reduce(x, group=group)
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank, group)
    entries = entries_of(group, pickle.loads(c10d._dump_fr_trace()))
    dist.destroy_process_group(group)
    return [(entry["is_p2p"], entry["collective_seq_id"], entry["state"]) for entry in entries]


@pytest.mark.pools("shm")
def test_a_call_that_never_starts_leaves_no_record_and_takes_no_number(peers):
    expected = [(False, 1, "completed"), (True, 2, "completed")]
    assert peers.run(after_calls_without_a_thread)[:2] == [expected] * 2


def pending_message(rank, size):
    group, side = dist.new_group(), group_with(workspace="3K")
    if rank == 0:
        work = dist.irecv(torch.ones(4, 2), None, group)
        (entry,) = entries_of(group, pickle.loads(c10d._dump_fr_trace(onlyActive=True)))
        assert entry["is_p2p"] and "pending_message" in [frame["name"] for frame in entry["frames"]]
    dist.barrier(side)
    if rank < 2:
        (work if rank == 0 else dist.isend(torch.ones(4, 2), 0, group)).wait()
    entries = entries_of(group, pickle.loads(c10d._dump_fr_trace()))
    dist.destroy_process_group(group)
    return [(e["profiling_name"], e["collective_seq_id"], e["state"], e["frames"]) for e in entries]


@pytest.mark.pools("host")
def test_a_message_is_recorded_while_it_waits_and_numbered_alike_at_both_ends(peers):
    assert peers.run(pending_message)[:2] == [
        [("nccl:recv 0<-1", 3, "completed", [])],
        [("nccl:send 1->0", 3, "completed", [])],
    ]


def test_a_busy_group_does_not_hide_a_call_on_nccl_that_a_rank_has_not_made(monkeypatch):
    """The records are those of rank 0, in a job whose busy group has overwritten 5,000 calls."""
    common = dict(operation="all_reduce", on_gpu_route=True, even=True, peer=0, dtype="Float")
    common |= dict(shape=[4], input_count=4, output_count=4, timeout_ms=1, thread=0, ended_ns=0)
    calls = [("quiet", 6, "on stream"), ("busy", 5001, "on stream"), ("quiet", 7, "unmatched")]
    records = [
        dict(common, id=i, created_ns=i, sequence=sequence, state=state)
        | {"group": _C.GroupLabel(name, name, "", [0, 1], 0)}
        for i, (name, sequence, state) in enumerate(calls)
    ]
    monkeypatch.setattr(_C, "flight_records", lambda: (records, 5000))
    trace = pickle.loads(_flight_recorder.dump(lambda *_: pickle.dumps({})))
    _marker, *kept = align_trace_from_beginning({0: trace["entries"]})[0]
    found = [(entry["process_group"][0], entry["collective_seq_id"]) for entry in kept]
    assert found == [("busy/gpu", 5001), ("quiet/gpu", 7)]


def keep_the_dumps(size, store):
    dumps = [Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{r}") for r in range(size)]
    eventually(lambda: all(map(Path.exists, dumps)))
    for dump in dumps:
        (dump.parents[1] / "kept" / dump.name).write_bytes(dump.read_bytes())
    store.set("dumped", "1")


def one_rank_is_stuck_elsewhere():
    """After calls of every kind, the last rank waits in the store until all have dumped.

    Rank 1 is the middle stage of a pipeline, and so makes more calls than the others.
    """
    programs.start(pg_options=Options(warn_after=1))
    rank, size = dist.get_rank(), dist.get_world_size()
    x, pair = ramp(rank, 2 * size, 3), dist.new_group([0, 2], pg_options=Options(warn_after="off"))
    for step in range(40):
        if rank > 0:
            dist.recv(x, rank - 1)
        if rank < size - 1:
            dist.send(x, rank + 1)
        if step % 4 == 0:
            dist.all_reduce(x)
    collectives.all_gather(x[: rank + 1], sizes=list(range(1, size + 1)))
    collectives.reduce_scatter(x.bfloat16(), dtype=torch.float32)
    collectives.all_to_all(x[: rank + 1], 0, 0, split_sizes="auto", concat_sizes="auto")
    dist.gather(x, None if rank else [x.clone() for _ in range(size)])
    dist.scatter(x, None if rank else [x.clone() for _ in range(size)])
    dist.reduce(x, 1)
    dist.all_reduce(x.to_sparse())
    for step in range(3):
        work = dist.isend(x[: step + 1].clone(), (rank + 1) % size)
        dist.recv(x[: step + 1], None if step else (rank - 1) % size)
        work.wait()
        dist.barrier()
    if rank != 1:
        dist.broadcast(x, 0, pair)
    if rank == size - 1:
        store = dist.distributed_c10d._get_default_store()
        threading.Thread(target=keep_the_dumps, args=[size, store.clone()]).start()
        store.wait(["dumped"])
    dist.all_reduce(ramp(rank, 7, 11))
    dist.destroy_process_group()


@pytest.mark.parametrize(("transport", "entries"), [("shm", 2000), ("gloo", 80), ("shm", 30)])
def test_torchfrtrace_names_the_missing_rank_of_a_stalled_job(tmp_path, transport, entries):
    """With 80 entries only rank 1 has overwritten some, and with 30 all ranks have."""
    (tmp_path / "kept").mkdir()
    env = {"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "new" / "trace_")}
    env["TORCH_FR_BUFFER_SIZE"] = str(entries)
    launch.Plain(transport).run(3, *launch.job(one_rank_is_stuck_elsewhere), env=env).check()
    tool = "from torch.distributed.flight_recorder.fr_trace import main; main()"
    said = subprocess.run(
        [sys.executable, "-c", tool, tmp_path / "kept"], capture_output=True, text=True, check=True
    )
    report = said.stdout + said.stderr
    assert report.count("sequence number") == 1, report
    for words in (
        "nccl:all_reduce",
        "missing ranks: {2}",
        "[[7, 11]]",
        "one_rank_is_stuck_elsewhere",
    ):
        assert words in report, report
