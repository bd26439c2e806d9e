"""On a rank: what densecoll writes to stderr."""

import contextlib
import os
import re
import tempfile
from datetime import datetime, timedelta


class Log:
    def __init__(self, file):
        self._file = file

    def lines(self):
        """Without "densecoll: " and the time, which must be the present."""
        text, found = os.pread(self._file.fileno(), 1 << 20, 0).decode(), []
        for time, line in re.findall(r"^densecoll: (\S+ \S+) (rank \d+: .*)", text, re.MULTILINE):
            assert abs(datetime.fromisoformat(time) - datetime.now()) < timedelta(minutes=5)
            found.append(line)
        return found


@contextlib.contextmanager
def captured():
    with tempfile.TemporaryFile() as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield Log(file)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
