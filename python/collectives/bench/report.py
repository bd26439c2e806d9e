"""The benchmark's table and its JSON."""

import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from collectives.bench import noise
from collectives.bench.arguments import DIRECT, NATIVE, STDOUT

JSON_VERSION = 1  # Keys and rows may be added within a version. None may go, or change its meaning.
OURS = ("densecoll", DIRECT, NATIVE)  # The values of a row's "backend" that densecoll answers for.
TERMINAL = (
    "_DENSECOLL_TERMINAL"  # Set for ranks whose output reaches a terminal through a launcher.
)
_SHOWN_APART = ("notes", "channels", "cores", "busy_cores")
Case = TypeVar("Case")


@dataclass(frozen=True)
class Column:
    key: str  # In a row, and so in the JSON.
    title: str
    unit: str
    width: int
    format: str = ""
    scale: float = 1


SPREAD = Column("spread", "spread", "(%)", 6, ".0f", 0.01)


def time_columns(unit: str = "us") -> list[Column]:
    """The columns of a measure.Timing."""
    titles = {"time_us": "time", "least_us": "min", "greatest_us": "max"}
    scale = {"us": 1, "ms": 1e3}[unit]
    return [
        *(Column(k, title, f"({unit})", 9, ".1f", scale) for k, title in titles.items()),
        SPREAD,
    ]


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def write_whole(path: Path, data: bytes) -> None:
    """Writes the file atomically, unless it is a pipe or a device."""
    if path.exists() and not path.is_file():  # A pipe or a device, which must not be replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Report:
    """Prints each row as it comes. A report that is not `visible` prints and writes nothing."""

    def __init__(
        self,
        columns: list[Column],
        setup: dict[str, Any],
        json_path: Path | None,
        device: torch.device,
        visible: bool = True,
    ) -> None:
        self._columns = columns
        self._json_path = json_path if visible else None
        self._visible = visible
        self._prints = visible and json_path != STDOUT
        # Progress shares the table's stream. A launcher would not keep two streams in order.
        # Open MPI makes a rank's stdout a terminal even if mpirun's is a file, but not its stderr.
        is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self._on_terminal = self._prints and (is_terminal or TERMINAL in os.environ)
        self.rows: list[dict[str, Any]] = []
        self.setup = {
            "densecoll": version("densecoll"),
            "torch": str(torch.__version__),
            "processor": _processor(device),
            **setup,
        }
        facts = {k: v for k, v in self.setup.items() if v is not None and k not in _SHOWN_APART}
        self.note(", ".join(f"{name} {value}" for name, value in facts.items()))
        for text in setup.get("notes", []):
            self.note(text)
        self._warnings: list[str] = []
        self._warn(noise.before_running(setup))

    def note(self, text: str) -> None:
        self._print(f"# {text}".rstrip())

    def _warn(self, texts: list[str]) -> None:
        self._warnings += texts
        for text in texts:
            self.note(f"Warning: {text}")
            if self._visible and not self._prints:
                print(f"densecoll: warning: {text}", file=sys.stderr, flush=True)

    def heading(self, title: str) -> None:
        self.note("")
        self.note(title)
        for line in ("title", "unit"):
            self._print("#" + self._line([getattr(c, line) for c in self._columns])[1:])

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        cells = []
        for column in self._columns:
            value = row[column.key]
            if isinstance(value, int | float) and column.format:
                value = format(value / column.scale, column.format)
            if column is SPREAD and noise.is_unsteady(row):
                value += "!"
            cells.append("N/A" if value is None else str(value))
        self._print(self._line(cells))

    def run_cases(
        self,
        cases: Sequence[Case],
        label: Callable[[Case], tuple[str, str]],
        rows_of: Callable[[Case], list[dict[str, Any]]],
    ) -> int:
        """Adds each case's rows, and returns the wrong count of those that are densecoll's.

        `label` gives a case's heading, and the rest of its line of progress.
        """
        wrong, last_heading = 0, None
        for index, case in enumerate(cases):
            heading, detail = label(case)
            if heading != last_heading:
                self.heading(heading)
            last_heading = heading
            self.progress(f"[{index + 1}/{len(cases)}] {heading} {detail}")
            rows = rows_of(case)
            wrong += sum(row["wrong"] or 0 for row in rows if row["backend"] in OURS)
            for row in rows:
                self.add(row)
        self.note("")
        if any(row["backend"] == DIRECT for row in self.rows):
            self.note(
                f"The {DIRECT} rows time collectives.all_reduce(x, out=x) and the like, which skip "
                "torch.distributed."
            )
        return wrong

    def save(self) -> None:
        """Ends the report with its warnings, and writes the JSON."""
        self._warn(noise.after_running(self.rows))
        if (path := self._json_path) is None:
            return
        document = {"version": JSON_VERSION, "setup": self.setup, "results": self.rows}
        document["warnings"] = self._warnings
        text = json.dumps(document, indent=1) + "\n"
        if path == STDOUT:
            print(text, end="", flush=True)
            return
        write_whole(path, text.encode())

    def progress(self, text: str) -> None:
        """Shows what is running, on a terminal only. The next line of any kind replaces it."""
        if self._on_terminal:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\033[K{text[:width]}", end="", flush=True)

    def _line(self, cells: list[str]) -> str:
        padded = (cell.rjust(c.width) for cell, c in zip(cells, self._columns, strict=True))
        return " ".join(padded).rstrip()

    def _print(self, line: str) -> None:
        self.progress("")
        if self._prints:
            print(line, flush=True)
