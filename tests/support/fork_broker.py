"""Hands each fork_client.py to a fork_server.py that started as that client's Python would have.

usage: fork_broker.py LISTENER

One broker serves all of pytest's workers. It starts a server when a client first needs one.
"""

import contextlib
import functools
import marshal
import os
import socket
import subprocess
import sys

# The loader, Python, torch and densecoll read these as they start.
READ_AT_START = (
    *("LD_", "MALLOC_", "GLIBC_", "PYTHON"),
    *("TORCH_", "PYTORCH_", "OMP_", "MKL_", "CUDA_", "DENSECOLL_REPLACE"),
)


def start_conditions(environment):
    # Launchers repeat the folders of a search path, which changes nothing.
    return frozenset(
        (name, ":".join(dict.fromkeys(value.split(":"))) if name.endswith("PATH") else value)
        for name, value in environment.items()
        if name.startswith(READ_AT_START)
    )


@functools.lru_cache(maxsize=8)
def server_for(python, modules, conditions):
    """A server ends once the cache has dropped, and so closed, the socket that this returns."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    program = f"from support import fork_server; fork_server.main{(theirs.fileno(), *modules)!r}"
    env = {name: value for name, value in os.environ.items() if not name.startswith(READ_AT_START)}
    with theirs:
        command = [python, "-c", program]
        subprocess.Popen(command, env=env | dict(conditions), pass_fds=[theirs.fileno()])
    return ours


def main(listener):
    while True:
        # A launcher may kill a client at any time.
        with listener.accept()[0] as client, contextlib.suppress(ConnectionError, EOFError):
            python, modules, environment = marshal.loads(client.recv(1 << 18))
            server = server_for(python, modules, start_conditions(environment))
            socket.send_fds(server, [b"client"], [client.fileno()])


main(socket.socket(fileno=int(sys.argv[1])))
