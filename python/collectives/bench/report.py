"""The benchmark's table and its JSON."""

import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from collectives import __version__
from collectives._transports import _libmpi
from collectives.bench import job, noise
from collectives.bench.arguments import STDOUT, Plan
from collectives.bench.noise import Row

JSON_VERSION = 1  # Keys and rows may be added within a version. None may go, or change its meaning.
OURS = ("densecoll", "direct", "native")  # The backends whose results densecoll answers for.
TIMES = "time_us least_us greatest_us spread"
_SHOWN_APART = ("notes", "channels", "cores", "busy_cores")


class Column(NamedTuple):
    title: str
    width: int
    unit: str = ""
    format: str = ""


_SCALES = {"(MiB)": 1 << 20, "(%)": 0.01, "(ms)": 1e3}
# By a row's key. Any other key is the title of a column without a unit.
_COLUMNS = {
    "message_size": Column("message", 11, "(B)"),
    "size": Column("size", 11, "(B)"),
    "count": Column("count", 10, "(elements)"),
    "type": Column("type", 8),
    "layout": Column("layout", 13),
    "shape": Column("shape", 15, "(NxCxHxW)"),
    "batch": Column("batch", 8, "(a rank)"),
    "backend": Column("backend", 10),
    "hook": Column("with", 18),
    "loss": Column("loss", 9, "", ".6f"),
    "loss_difference": Column("off by", 7, "", ".1g"),
    "wrong": Column("#wrong", 6),
    "time_us": Column("time", 9, "(us)", ".1f"),
    "least_us": Column("min", 9, "(us)", ".1f"),
    "greatest_us": Column("max", 9, "(us)", ".1f"),
    "spread": Column("spread", 6, "(%)", ".0f"),
    "algbw_gbps": Column("algbw", 6, "(GB/s)", ".2f"),
    "busbw_gbps": Column("busbw", 6, "(GB/s)", ".2f"),
    "steps_per_second": Column("steps", 8, "(/s)", ".2f"),
    "extra_bytes": Column("extra", 6, "(MiB)", ".1f"),
    "peak_bytes": Column("peak", 6, "(MiB)", ".1f"),
    "kept_bytes": Column("kept", 7, "(MiB)", ".1f"),
    "kept_over_share": Column("/share", 6, "", ".2f"),
    "time_over_alone": Column("/alone", 6, "", ".2f"),
    "copy_us": Column("copy_", 9, "(us)", ".1f"),
    "memcpy_us": Column("memcpy", 9, "(us)", ".1f"),
    "time_over_copy": Column("/copy_", 6, "", ".2f"),
    "time_over_memcpy": Column("/memcpy", 7, "", ".2f"),
    "time_over_densecoll": Column("time", 7, "(ratio)", ".2f"),
}


def tensor_keys(dtype: torch.dtype, layout: str, shape: Sequence[int]) -> Row:
    name = str(dtype).removeprefix("torch.")
    return {"type": name, "layout": layout, "shape": "x".join(map(str, shape))}


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def write_whole(path: Path, data: bytes) -> None:
    """Keeps an earlier file if the write fails. A pipe or a device must not be replaced."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    partial = path.resolve().with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path.resolve())
    finally:
        partial.unlink(missing_ok=True)


class Report:
    """The first rank prints the rows as they come. `keys` names the columns, in their order."""

    def __init__(
        self, plan: Plan, device: torch.device, setup: dict[str, Any], keys: str, unit: str = "(us)"
    ) -> None:
        self._plan, self._heading = plan, ""
        self._columns = {key: _COLUMNS.get(key, Column(key, len(key))) for key in keys.split()}
        self._columns |= {
            key: column._replace(unit=unit)
            for key, column in self._columns.items()
            if column.unit == "(us)"
        }
        self.rows: list[Row] = []
        mpi = _libmpi.already_loaded()
        self.setup: dict[str, Any] = {"densecoll": __version__, "torch": str(torch.__version__)}
        self.setup |= {"processor": _processor(device), **setup}
        self.setup |= {"mpi": mpi and mpi.version, "notes": plan.notes}
        facts = {k: v for k, v in self.setup.items() if v is not None and k not in _SHOWN_APART}
        self.note(", ".join(f"{name} {value}" for name, value in facts.items()), *plan.notes)
        self._warnings: list[str] = []
        self._warn(noise.before_running(setup))

    def note(self, *texts: str) -> None:
        for text in texts:
            self._print(f"# {text}")

    def add(self, heading: str, rows: list[Row]) -> None:
        if heading != self._heading:
            self._heading = heading
            self.note("", heading)
            self._print("#" + self._line([column.title for column in self._columns.values()])[1:])
            self._print("#" + self._line([column.unit for column in self._columns.values()])[1:])
        for row in rows:
            self.rows.append(row)
            self._print(self._line([self._cell(row, key) for key in self._columns]))

    def end(self, what_is_wrong: str, *notes: str) -> int:
        """Prints the count of what is wrong and the warnings, and saves. Returns the status."""
        wrong = sum(row["wrong"] or 0 for row in self.rows if row.get("backend", OURS[0]) in OURS)
        self.note("", *notes, f"{what_is_wrong}: {wrong if self._plan.check else 'not checked'}")
        self._warn(noise.after_running(self.rows))
        document = {"version": JSON_VERSION, "setup": self.setup, "results": self.rows}
        text = json.dumps(document | {"warnings": self._warnings}, indent=1) + "\n"
        if job.is_first() and self._plan.json == STDOUT:
            print(text, end="", flush=True)
        elif job.is_first() and self._plan.json:
            write_whole(self._plan.json, text.encode())
        return int(wrong > 0)

    def _warn(self, texts: list[str]) -> None:
        self._warnings += texts
        for text in texts:
            self.note(f"Warning: {text}")
            if job.is_first() and self._plan.json == STDOUT:
                print(f"densecoll: warning: {text}", file=sys.stderr, flush=True)

    def _cell(self, row: Row, key: str) -> str:
        value, column = row[key], self._columns[key]
        if value is not None and column.format:
            value = format(value / _SCALES.get(column.unit, 1), column.format)
        mark = "!" if key == "spread" and noise.is_unsteady(row) else ""
        return "N/A" if value is None else f"{value}{mark}"

    def _line(self, cells: list[str]) -> str:
        widths = (column.width for column in self._columns.values())
        return " ".join(map(str.rjust, cells, widths))

    def _print(self, line: str) -> None:
        if job.is_first() and self._plan.json != STDOUT:
            print(line.rstrip(), flush=True)
