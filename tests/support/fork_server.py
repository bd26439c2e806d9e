"""Imports torch once, and forks a process for each fork_client.py that asks for one.

Importing torch is most of a short job's time. The forked process takes its client's arguments,
environment, descriptors, cores and namespaces, except that of process ids. It ends as any Python
does, with its exit handlers. The client stands in for it towards the launcher: it passes signals
on, and ends with the same status.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # A flag in /proc/PID/stat.
_FIRST_SPARE_DESCRIPTOR = 512


def main(broker, *modules):
    gc.disable()
    # The forked process fails at the same import, where a test can see the error.
    with contextlib.suppress(Exception):
        for module in modules:
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    request, descriptors = _serve(socket.socket(fileno=broker))
    for kind in request["namespaces"]:
        _enter_namespace(kind, descriptors.pop(0))
    _take_descriptors(request["descriptors"], descriptors)
    _take_environment(request["environment"])
    _pose_as_child_of(request["parent"])
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cores"])
    for module in modules:
        importlib.import_module(module)
    sys.modules["torch"].default_generator.seed()
    _run(*request["arguments"])


def _serve(broker):
    """Returns only in a forked process, which is to run the request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if not (received := socket.recv_fds(broker, 16, 1)[1]):
            os._exit(0)
        client = socket.socket(fileno=received[0])
        if os.fork() == 0:
            break
        client.close()
    broker.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, *_ = socket.recv_fds(client, 1 << 18, 250)
    if (rank := os.fork()) == 0:
        client.close()
        return marshal.loads(message), descriptors
    # This process only reports to the client. A launcher expects a rank's descriptors to be
    # closed by the time that the rank has ended.
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        client.send(marshal.dumps(rank))
        client.send(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])))
    finally:
        os._exit(0)


def _enter_namespace(kind, descriptor):
    if not os.path.samestat(os.stat(descriptor), os.stat(f"/proc/self/ns/{kind}")):
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0, f"cannot enter the {kind} namespace"
    os.close(descriptor)


def _take_descriptors(numbers, received):
    """The last one is a pipe that only the client can write. Its end kills this process."""
    *spares, pipe = (
        fcntl.fcntl(d, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR) for d in received
    )
    for descriptor in received:
        os.close(descriptor)
    for number, spare in zip(numbers, spares, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _take_environment(environment):
    # launch.Job finds its processes by a variable in /proc/PID/environ, which shows only the
    # strings that the server started with. Every job's id has the same length.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    job_id = environment["TEST_JOB_ID"].encode()
    ctypes.memmove(getenv(b"TEST_JOB_ID"), job_id, len(job_id))
    os.environ.clear()
    os.environ.update(environment)


def _pose_as_child_of(parent):
    """densecoll finds the launcher among a rank's ancestors, and takes no fork for a rank.

    So this process shows it the client's parent, and no fork. Its own children show the truth.
    """
    pid, getppid, read_bytes = os.getpid(), os.getppid, Path.read_bytes

    def read_as_if_executed(path):
        content = read_bytes(path)
        if str(path) != "/proc/self/stat" or os.getpid() != pid:
            return content
        head, bracket, tail = content.rpartition(b") ")
        fields = tail.split()
        fields[6] = b"%d" % (int(fields[6]) & ~_FORKED_WITHOUT_EXEC)
        return head + bracket + b" ".join(fields)

    os.getppid = lambda: parent if os.getpid() == pid else getppid()
    Path.read_bytes = read_as_if_executed


def _run(first, *rest):
    """As `python first *rest` would."""
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv, sys.path[0] = list(rest), os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")
