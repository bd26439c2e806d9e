"""The benchmark's table and its JSON."""

import json
import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from collectives.bench.arguments import STDOUT

JSON_VERSION = 1


@dataclass(frozen=True)
class Column:
    key: str  # In a row, and so in the JSON.
    title: str
    unit: str
    width: int
    format: str = ""
    scale: float = 1


def _processor() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


class Report:
    """Prints each row as it comes. A report that is not `visible` prints and writes nothing."""

    def __init__(
        self,
        columns: list[Column],
        setup: dict[str, Any],
        json_path: Path | None,
        visible: bool = True,
    ) -> None:
        self._columns = columns
        self._json_path = json_path if visible else None
        self._prints = visible and json_path != STDOUT
        self._rows: list[dict[str, Any]] = []
        self._setup = {
            "densecoll": version("densecoll"),
            "torch": str(torch.__version__),
            "processor": _processor(),
            **setup,
        }
        self.note(", ".join(f"{name} {value}" for name, value in self._setup.items()))

    def note(self, text: str) -> None:
        self._print(f"# {text}".rstrip())

    def heading(self, title: str) -> None:
        self.note("")
        self.note(title)
        for line in ("title", "unit"):
            self._print("#" + self._line([getattr(c, line) for c in self._columns])[1:])

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        cells = []
        for column in self._columns:
            value = row[column.key]
            if isinstance(value, int | float) and column.format:
                value = format(value / column.scale, column.format)
            cells.append("N/A" if value is None else str(value))
        self._print(self._line(cells))

    def save(self) -> None:
        if (path := self._json_path) is None:
            return
        document = {"version": JSON_VERSION, "setup": self._setup, "results": self._rows}
        text = json.dumps(document, indent=1) + "\n"
        if path == STDOUT:
            print(text, end="", flush=True)
            return
        if path.exists() and not path.is_file():  # A pipe or a device, which must not be replaced.
            path.write_text(text)
            return
        path = path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            partial.write_text(text)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _line(self, cells: list[str]) -> str:
        padded = (cell.rjust(c.width) for cell, c in zip(cells, self._columns, strict=True))
        return " ".join(padded).rstrip()

    def _print(self, line: str) -> None:
        if self._prints:
            print(line, flush=True)
