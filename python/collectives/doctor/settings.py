"""Checks the DENSECOLL_* variables."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from collectives import _settings, replace
from collectives._bootstrap import _replace
from collectives.doctor.report import Finding, problem


@contextlib.contextmanager
def without_mistakes() -> Iterator[tuple[dict[str, Any], list[Finding]]]:
    """Gives the settings, and what there is to say of them. Bad ones are unset meanwhile, so that
    the ranks can still meet and the other checks run.
    """
    good, bad, problems = [], {}, []
    parsers: dict[str, Callable[[str, str], object]] = {
        _settings.variable(name): functools.partial(_settings._parse, name)
        for name in _settings._DECLARED
    }
    parsers[_replace.VARIABLE] = _replace.parse
    replace([])  # The doctor asks for densecoll by name.
    for variable, parse in parsers.items():
        if value := os.environ.get(variable, "").strip():
            try:
                parse(value, variable)
                good.append(f"{variable}={value}")
            except ValueError as error:
                bad[variable] = os.environ.pop(variable)
                problems.append(problem("settings", error))
    problems += [problem("settings", message) for message in _settings.unknown_variables()]
    text = f"{', '.join(good)}, and otherwise the defaults" if good else "the defaults"
    if bad:
        text += f", here also in place of {', '.join(bad)}"
    try:
        yield _settings.resolve(), [Finding("settings", text), *problems]
    finally:
        os.environ.update(bad)


def asking_for_mpi(values: dict[str, Any]) -> list[str]:
    """The variables that force the MPI transport."""
    return [_settings.variable(name) for name in ("cpu", "cuda") if values[name] == "mpi"]
