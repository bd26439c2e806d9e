"""Adds densecoll's calls to the dumps of torch's flight recorder, as torchfrtrace expects them.

That tool knows a fixed list of backends and operations, and compares the entries of all the ranks
of a group. So the entries use NCCL's names, and hold only sizes in which the ranks must match.
"""

import functools
import json
import math
import os
import pickle
import sys
import threading
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from collectives import _torch
from collectives._extension import _C

_Entry = dict[str, Any]
_Shapes = list[list[int]]

_UNFINISHED = 10**18
_LISTS = {
    "all_gather": "ALLGATHER_coalesced",
    "reduce_scatter": "REDUCE_SCATTER_coalesced",
    "all_reduce": "allreduce_coalesced",
}
_dumping = threading.Lock()


def dump(
    stock: Callable[..., bytes],
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
    *more: Any,
    **named: Any,
) -> bytes:
    """Takes the place of `stock`, torch's _dump_fr_trace(), which has more arguments from 2.15."""
    trace = pickle.loads(stock(includeCollectives, includeStackTraces, onlyActive, *more, **named))
    _add_to(trace, includeCollectives, includeStackTraces, onlyActive, int)
    return pickle.dumps(trace)


def dump_json(
    stock: Callable[..., bytes],
    includeCollectives: bool | None = None,
    onlyActive: bool | None = None,
    *more: Any,
    **named: Any,
) -> bytes:
    trace = json.loads(stock(includeCollectives, onlyActive, *more, **named))
    _add_to(trace, includeCollectives, False, onlyActive, str)
    return json.dumps(trace).encode()


def dump_prefix() -> str | None:
    """What the name of each rank's dump begins with, if the user wants dumps of a stalled job."""
    names = "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
    return next(filter(None, map(os.environ.get, names)), None)


def write_dump_of_failure(rank: int) -> None:
    """Writes one dump for the process, under the settings of torch's own dump at a timeout.

    The caller's thread then ends the process, so a second caller waits until the dump is written.
    """
    names = "TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"
    wanted = next(filter(None, map(os.environ.get, names)), "1")
    if wanted.lower() not in ("0", "n", "no", "f", "false"):
        with _dumping:
            _write_one_dump(rank)


def write_dump(rank: int) -> None:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    prefix = dump_prefix() or f"{cache}/torch/comm_lib_trace_"
    path = Path(f"{prefix}{rank}").expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.part")
        partial.write_bytes(_torch.flight_recorder_dump())
        partial.replace(path)
    except OSError as error:
        _C.log_line(rank, f"could not write the flight recorder's dump: {error}")
    else:
        _C.log_line(rank, f"wrote the flight recorder's dump to {path}")


_write_one_dump = functools.cache(write_dump)


def _add_to(
    trace: dict[str, Any],
    with_entries: bool | None,
    with_stacks: bool | None,
    only_active: bool | None,
    number: Callable[[int], object],
) -> None:
    stacks = {} if with_stacks is False else sys._current_frames()
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    entries = []
    records, greatest_overwritten = _C.flight_records()
    for record in records:
        name, description, ranks = _group_of(record)
        entry = _entry_of(record, ranks)
        entry["process_group"], entry["pg_id"] = (name, description), zlib.crc32(name.encode())
        entry["thread_name"] = threads.get(record["thread"], "")
        if with_stacks is not False:
            is_waiting = record["state"] == "pending" and record["thread"] in stacks
            entry["frames"] = _frames_of(stacks[record["thread"]]) if is_waiting else []
        config = {"name": name, "desc": description, "ranks": str(ranks)}
        trace.setdefault("pg_config", {})[name] = config
        status = trace.setdefault("pg_status", {}).setdefault(
            str(entry["pg_id"]),
            {f"last_{stage}_collective": number(-1) for stage in ("started", "completed")},
        )
        status["last_enqueued_collective"] = number(entry["collective_seq_id"])
        if entry["state"] == "completed":
            status["last_completed_collective"] = number(entry["collective_seq_id"])
        if not (only_active and entry["retired"]):
            entries.append(entry)
    if with_entries is not False and entries:
        stock = trace.get("entries", [])
        # Of torch's own entries, as many are overwritten as precede the first.
        greatest_overwritten = max(greatest_overwritten, stock[0]["record_id"] if stock else 0)
        entries = sorted(entries + stock, key=lambda entry: entry["time_created_ns"])
        for entry in entries:
            entry["record_id"] = _record_id_of(entry)
        if greatest_overwritten and not only_active:
            entries.insert(0, _marker(trace, records[0], greatest_overwritten + 1))
        else:
            entries[0]["record_id"] = 0
        trace["entries"] = entries


def _record_id_of(entry: _Entry) -> int:
    """torchfrtrace drops the entries whose record_id is below that of any dump's first entry.

    Ranks may make different numbers of calls, so a count of the rank's own would drop a call on
    some ranks only. A call's sequence number is the same on all. That one threshold serves all
    groups, so a busy group's would hide a quiet group's calls. Unfinished calls therefore always
    stay. A call on NCCL is unfinished until the call checks have found it on all ranks.
    """
    number: int = entry["collective_seq_id"]
    if entry.get("backend") == "densecoll" and entry["is_p2p"]:
        number //= 2
    is_finished = entry["state"] == "completed" or entry.get("is_on_stream")
    return number if is_finished and not entry.get("is_unmatched") else _UNFINISHED + number


def _marker(trace: dict[str, Any], oldest: _Entry, record_id: int) -> _Entry:
    """A first entry that sets where the comparison starts: a barrier of this rank alone."""
    rank = oldest["group"].global_rank
    name, description = f"overwritten/{rank}", "older calls were overwritten"
    trace["pg_config"][name] = {"name": name, "desc": description, "ranks": str([rank])}
    barrier = oldest | {"operation": "barrier", "sequence": 1, "state": "completed"}
    return _entry_of(barrier, [rank]) | {
        "record_id": record_id,
        "process_group": (name, description),
        "pg_id": zlib.crc32(name.encode()),
        "thread_name": "",
        "frames": [],
    }


def _is_message(record: _Entry) -> bool:
    return record["operation"] in ("send", "recv")


def _group_of(record: _Entry) -> tuple[str, str, list[int]]:
    """torchfrtrace expects every rank of a group in each of its calls, in one order. So a pair's
    messages are a group of their own, and so are GPU calls that are numbered apart.
    """
    group: _C.GroupLabel = record["group"]
    if not _is_message(record):
        suffix = "/gpu" if record["on_gpu_route"] else ""
        return group.id + suffix, group.description, group.global_ranks
    # A receive from any rank has no peer until it is matched.
    peer = group.global_rank if record["peer"] < 0 else group.global_ranks[record["peer"]]
    pair = sorted({group.global_rank, peer})
    return f"{group.id}/{'-'.join(map(str, pair))}", group.description, pair


def _entry_of(record: _Entry, ranks: list[int]) -> _Entry:
    sequence = record["sequence"]
    if is_message := _is_message(record):
        own = ranks.index(record["group"].global_rank)
        peer, sends = len(ranks) - 1 - own, record["operation"] == "send"
        name = f"send {own}->{peer}" if sends else f"recv {own}<-{peer}"
        inputs = outputs = [record["shape"]]
        # The two ends of a message give it one number, which no other message of the pair has.
        sequence = 2 * sequence + (own if sends else peer) if len(ranks) == 2 else record["id"]
    else:
        name, inputs, outputs = _collective_of(record, len(ranks))
    completed = record["state"] == "completed"
    return {
        "thread_id": str(record["thread"]),
        "collective_seq_id": sequence,
        "p2p_seq_id": sequence if is_message else 0,
        "op_id": record["id"],
        "is_p2p": is_message,
        "backend": "densecoll",
        "is_on_stream": record["state"] in ("on stream", "unmatched"),
        "is_unmatched": record["state"] == "unmatched",
        "profiling_name": f"nccl:{name}",
        "input_sizes": inputs,
        "input_dtypes": [record["dtype"]],
        "output_sizes": outputs,
        "output_dtypes": [record["dtype"]],
        "state": "completed" if completed else "scheduled",
        "retired": record["state"] != "pending",
        "time_created_ns": record["created_ns"],
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": record["ended_ns"] if completed else None,
        "timeout_ms": record["timeout_ms"],
    }


def _collective_of(record: _Entry, size: int) -> tuple[str, _Shapes, _Shapes]:
    name, shape = record["operation"], record["shape"]
    counts = record["input_count"], record["output_count"]
    if name == "barrier":
        return "all_reduce_barrier", [[0]], [[0]]
    if name == "all_to_all":
        return name, [[counts[0]]], [[counts[1]]]
    if name.endswith("_coalesced") or (name in _LISTS and not record["even"]):
        return _LISTS[name.removesuffix("_coalesced")], [[max(counts)]], [[max(counts)]]
    stacked = [size, *shape] if math.prod(shape) else [0]
    inputs = stacked if name in ("reduce_scatter", "scatter") else shape
    outputs = stacked if name in ("all_gather", "gather") else shape
    return name.removeprefix("sparse "), [inputs], [outputs]


def _frames_of(frame: Any) -> list[dict[str, Any]]:
    return [
        {"name": each.f_code.co_name, "filename": each.f_code.co_filename, "line": line}
        for each, line in traceback.walk_stack(frame)
    ]


# This module is imported as the first densecoll group is made.
_torch.join_flight_recorder(dump, dump_json)
