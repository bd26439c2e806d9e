"""Two hosts made of namespaces, joined by a veth pair and to nothing else."""

import contextlib
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from support.launch import Mpi, Plain
from support.pool import eventually

ADDRESSES = ["10.77.0.1", "10.77.0.2"]

OVER_VETH = {
    "MASTER_ADDR": ADDRESSES[0],
    "GLOO_SOCKET_IFNAME": "eth0",
    "HYDRA_IFACE": "eth0",
    "FI_TCP_IFACE": "eth0",
    "FI_SOCKETS_IFACE": "eth0",
    "UCX_TLS": "self,sm,tcp",
    "OMPI_MCA_btl": "self,sm,tcp",
}

# Enters the host of the first address among its arguments, and runs the rest as ssh would.
_REMOTE_SHELL = """#!/bin/sh
while case "$1" in 10.77.*) false ;; *) true ;; esac; do shift; done
host=$1
shift
exec ip netns exec {name}-$host unshare --uts --ipc --mount sh -c \
    'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec sh -c "$1"' "$host" "$*"
"""


def _ip(line):
    return subprocess.check_output(["ip", *line.split()])


@dataclass(frozen=True)
class Hosts:
    name: str
    remote_shell: Path

    def inside(self, index):
        """A command prefix. Processes under it share the host name and /dev/shm of this machine."""
        return ["ip", "netns", "exec", f"{self.name}-{ADDRESSES[index]}"]

    def link(self, interface, addresses):
        """Joins the hosts by a veth pair."""
        spaces = [self.inside(index)[-1] for index in (0, 1)]
        _ip(
            f"-n {spaces[0]} link add {interface} type veth peer name {interface} netns {spaces[1]}"
        )
        for space, address in zip(spaces, addresses, strict=True):
            _ip(f"-n {space} address add {address}/24 dev {interface}")
            _ip(f"-n {space} link set {interface} up")
        # The kernel may take a second to see the carrier, and until then libraries ignore the link.
        eventually(lambda: all(b"state UP" in _ip(f"-n {s} link show {interface}") for s in spaces))

    def named(self, index, addresses, *command):
        """The command on a host named node1 or node2, which knows only these hosts' addresses."""
        file = self.remote_shell.with_name(f"hosts-{uuid.uuid4().hex}")
        lines = [f"{address} node{host + 1}\n" for host, address in addresses.items()]
        file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        script = (
            f"hostname node{index + 1} && mount --bind {file} /etc/hosts && "
            'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        )
        return [
            *self.inside(index),
            "unshare",
            "--uts",
            "--ipc",
            "sh",
            "-c",
            script,
            "sh",
            *command,
        ]


@dataclass(frozen=True)
class Spread:
    """A launcher that puts the lower half of the ranks on one host, and the rest on the other."""

    hosts: Hosts
    mpi: Mpi | None = None  # Without one, the ranks are plain processes.
    env = OVER_VETH

    @property
    def name(self):
        return self.mpi.name if self.mpi else "gloo"

    def command(self, size):
        hosts, counts = self.hosts, [size // 2, size - size // 2]
        if self.mpi is None:
            prefixes = [hosts.inside(int(rank >= counts[0])) for rank in range(size)]
            return [*hosts.inside(0), *Plain(prefixes=prefixes).command(size)]
        slots = ",".join(f"{host}:{n}" for host, n in zip(ADDRESSES, counts, strict=True))
        if self.mpi.name == "openmpi":
            how = ["--prtemca", "plm_ssh_agent", hosts.remote_shell, "--host", slots]
        else:
            how = ["-launcher", "ssh", "-launcher-exec", hosts.remote_shell, "-hosts", slots]
            how += ["-localhost", ADDRESSES[0]]
        return [*hosts.inside(0), *self.mpi.command(size), *how]

    run = Mpi.run


@contextlib.contextmanager
def two_hosts(folder):
    name = f"densecoll-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        for space in (f"{name}-{address}" for address in ADDRESSES):
            _ip(f"netns add {space}")
            stack.callback(_ip, f"netns delete {space}")
            _ip(f"-n {space} link set lo up")
        remote_shell = folder / "ssh"
        remote_shell.write_text(_REMOTE_SHELL.format(name=name))
        remote_shell.chmod(0o755)
        hosts = Hosts(name, remote_shell)
        hosts.link("eth0", ADDRESSES)
        yield hosts
