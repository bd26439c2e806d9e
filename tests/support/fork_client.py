"""Acts as `python ARGUMENTS...`, which fork_server.py runs in a process that already has torch.

usage: fork_client.py BROKER_ADDRESS MODULES ARGUMENTS...   MODULES is a list with commas.
"""

import marshal
import os
import resource
import signal
import socket
import sys


def main(address, modules, *arguments):
    listed = os.listdir("/proc/self/fd")
    descriptors = [int(number) for number in listed if os.path.exists(f"/proc/self/fd/{number}")]
    namespaces = {
        kind: os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("ipc", "net", "uts", "mnt")
    }
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "descriptors": descriptors,
        "namespaces": list(namespaces),
        "folder": os.getcwd(),
        "cores": os.sched_getaffinity(0),
        "parent": os.getppid(),
    }
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    connection.send(marshal.dumps((sys.executable, tuple(modules.split(",")), dict(os.environ))))
    sent = [*namespaces.values(), *descriptors, os.pipe()[0]]
    socket.send_fds(connection, [marshal.dumps(request)], sent)
    rank = marshal.loads(connection.recv(64))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(rank, number))
    status = marshal.loads(connection.recv(64))
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


main(*sys.argv[1:])
