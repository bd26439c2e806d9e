"""Every setting, declared once: a field `name` of Options is also the variable DENSECOLL_NAME.

DENSECOLL_REPLACE is no setting of a group, and belongs to _bootstrap/_replace.py.
"""

import contextlib
import difflib
import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, ClassVar

_PREFIX = "DENSECOLL_"
_SWITCHES = {"1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


def parse_size(value: str | int) -> int:
    """Bytes, from `4096`, `64K`, `1.5 MiB` and the like. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("a size, such as 4096, 64K or 16MiB")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def _workspace(value: str | int) -> int:
    size = parse_size(value)
    if not 0 < size <= 1 << 40:
        raise ValueError("a size above 0 and at most 1024GiB")
    return size


def _delay(value: str | float | timedelta) -> float:
    """Seconds, or infinity for "off" and for 0."""
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    if _SWITCHES.get(text, text) in ("off", "never", "none", "inf"):
        return math.inf
    units = r"(ms)|(s|secs?|seconds?)?|(m|mins?|minutes?)|(h|hours?)"
    match = re.fullmatch(rf"(\d+\.?\d*|\.\d+)\s*(?:{units})", text)
    if not match:
        raise ValueError("a time, such as 90, 90s, 500ms or 5min, or off")
    return (
        float(match[1]) * (1e-3 if match[2] else 60 if match[4] else 3600 if match[5] else 1)
        or math.inf
    )


def _one_of(*choices: str, on: str = "on") -> Callable[[str], str]:
    """`on` is the choice that "on", "1", "true" and "yes" stand for."""

    def parse(value: str) -> str:
        choice = str(value).strip().lower()
        choice = _SWITCHES.get(choice, choice)
        choice = on if choice == "on" else choice
        if choice not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choice

    return parse


def _path(value: str) -> str:
    return os.path.expanduser(str(value).strip())


def _setting(default: str, parse: Callable[[Any], Any], *, shared: bool) -> Any:
    return field(default=None, metadata={"default": default, "parse": parse, "shared": shared})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one group: `init_process_group("densecoll", pg_options=Options(...))`.

    A field left at None comes from its environment variable, or else has its default.
    docs/settings.md describes each.
    """

    cpu: str | None = _setting("auto", _one_of("auto", "shm", "mpi", "gloo"), shared=True)
    cuda: str | None = _setting("auto", _one_of("auto", "nccl", "mpi", "host"), shared=True)
    agree: str | None = _setting("auto", _one_of("auto", "always", "assume", "off"), shared=True)
    reduce: str | None = _setting("auto", _one_of("auto", "exact", "native"), shared=True)
    workspace: int | str | None = _setting("16MiB", _workspace, shared=True)
    cuda_workspace: int | str | None = _setting("128MiB", _workspace, shared=True)
    host_id: int | str | None = _setting("", lambda value: str(value).strip(), shared=False)
    isa: str | None = _setting(
        "auto", _one_of("auto", "avx512", "avx2", "neon", "portable"), shared=False
    )
    shm_read: str | None = _setting("auto", _one_of("auto", "on", "off"), shared=False)
    mpi_cuda: str | None = _setting("auto", _one_of("auto", "on", "off"), shared=False)
    libmpi: str | None = _setting("", _path, shared=False)
    log: str | None = _setting("off", _one_of("off", "info", "debug", on="info"), shared=False)
    warn_after: float | str | None = _setting("60s", _delay, shared=False)

    _timeout: ClassVar[None] = None  # DeviceMesh looks for it in any backend's options.

    def __post_init__(self) -> None:
        for name in _DECLARED:
            if (value := getattr(self, name)) is not None:
                _parse(name, value, f"Options.{name}")


_DECLARED = {declared.name: declared.metadata for declared in fields(Options)}


def variable(name: str) -> str:
    return _PREFIX + name.upper()


def _parse(name: str, value: Any, source: str) -> Any:
    try:
        return _DECLARED[name]["parse"](value)
    except ValueError as wanted:
        raise ValueError(f"densecoll: {source} is {value!r}, but must be {wanted}.") from None


def unknown_variables() -> list[str]:
    """A message for each variable that looks like a setting and is not."""
    names = [*_DECLARED, "replace"]
    known = ", ".join(map(variable, names))
    messages = []
    for name in sorted(os.environ):
        if name.upper().startswith(_PREFIX) and name not in map(variable, names):
            near = difflib.get_close_matches(name[len(_PREFIX) :].lower(), names, n=1)
            hint = f" Did you mean {variable(near[0])}?" if near else ""
            messages.append(f"densecoll: {name} is not a setting.{hint} The settings are {known}.")
    return messages


def resolve(options: Options | None = None) -> dict[str, Any]:
    """The value of every setting. Warns about variables that look like settings and are not."""
    if options is not None and not isinstance(options, Options):
        raise TypeError(
            f"densecoll: pg_options must be a collectives.Options, not {type(options).__name__}."
        )
    for message in unknown_variables():
        warnings.warn(message, stacklevel=2)
    return {name: _value(options, name) for name in _DECLARED}


def _value(options: object, name: str) -> Any:
    value = getattr(options, name, None)
    if value is None:
        value = os.environ.get(variable(name), "").strip() or _DECLARED[name]["default"]
    return _parse(name, value, variable(name))


def value_or_default(options: object, name: str) -> Any:
    """For a setting that is needed before the ranks can tell each other of a bad value."""
    with contextlib.suppress(ValueError):
        return _value(options, name)
    return _parse(name, _DECLARED[name]["default"], name)


def shared(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that shape what goes on the wire, in which all ranks must match."""
    return {name: value for name, value in settings.items() if _DECLARED[name]["shared"]}
