"""Several hosts, and containers, made of namespaces. These need root."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import collectives
from support import programs
from support.hosts import ADDRESSES, two_hosts
from support.launch import Plain, job
from support.pool import Pool
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED
from test_any_layout import FORMS, Case, Rank, run_case
from test_errors import mismatch

pytestmark = pytest.mark.usefixtures("namespaces")

OVER_VETH = {
    "MASTER_ADDR": ADDRESSES[0],
    "GLOO_SOCKET_IFNAME": "eth0",
    "HYDRA_IFACE": "eth0",
    "FI_TCP_IFACE": "eth0",
    "FI_SOCKETS_IFACE": "eth0",
    "UCX_TLS": "self,sm,tcp",
    "OMPI_MCA_btl": "self,sm,tcp",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
}


@dataclass(frozen=True)
class Spread:
    """A launcher for a pool with two ranks on each host."""

    words: list
    env = OVER_VETH

    def command(self, size):
        return self.words


@pytest.fixture(scope="module")
def hosts(namespaces, tmp_path_factory):
    if not shutil.which("ip"):
        pytest.skip("making hosts needs iproute2")
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def transports(rank, size):
    local = dist.new_subgroups(2)[0]
    programs.check_sum(local)
    return collectives.info().cpu.transport, collectives.info(local).cpu.transport


def check_contract(pool, transport):
    assert pool.run(transports) == [(transport, "shm")] * 4
    layouts = [CHANNELS_LAST, CONTIGUOUS, NARROWED, CHANNELS_LAST]
    ranks = tuple(Rank(layout, layout, async_op=layout is NARROWED) for layout in layouts)
    for form in [form for form in FORMS if "stacked" not in form]:
        shapes = tuple((2 + r % 2 * ("uneven" in form), 3, 131, 147) for r in range(4))
        for dtype in (torch.float32, torch.bfloat16):
            pool.run(run_case, Case(form, dtype, shapes, ranks, root=2, workspace="1M"))
    assert all("rank 3 passed [30" in text for text in pool.run(mismatch, "passed [30, 10"))


def test_gloo_between_hosts(hosts):
    words = Plain(prefixes=[hosts.inside(rank // 2) for rank in range(4)]).command(4)
    with Pool(Spread([*hosts.inside(0), *words]), 4) as pool:
        check_contract(pool, "gloo")


def test_mpi_between_hosts(hosts, mpi):
    slots = ",".join(f"{address}:2" for address in ADDRESSES)
    if mpi.name == "openmpi":
        how = ["--prtemca", "plm_ssh_agent", hosts.remote_shell, "--host", slots]
    else:
        how = ["-launcher", "ssh", "-launcher-exec", hosts.remote_shell, "-hosts", slots]
        how += ["-localhost", ADDRESSES[0]]
    with Pool(Spread([*hosts.inside(0), *mpi.command(4), *how]), 4) as pool:
        check_contract(pool, "mpi")


def with_dev_shm(size):
    """A command prefix that gives a /dev/shm of its own, which is full."""
    script = f"mount -t tmpfs -o size={size} tmpfs /dev/shm && fallocate -l {size} /dev/shm/full"
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_containers_that_share_a_name_but_not_memory_are_different_hosts():
    output = Plain(prefixes=[with_dev_shm("4k")]).run(2, *job(programs.says_its_transport)).check()
    assert output.count("gloo, no MPI") == 2 and "the ranks are on 2 hosts" in output
    assert "Warning" not in output


def test_full_dev_shm_does_not_matter():
    class Cramped(Plain):
        def command(self, size):
            return [*with_dev_shm("4k"), *super().command(size)]

    output = Cramped().run(2, *job(programs.moves_more_than_the_workspace)).check()
    assert output.count("shm, no MPI") == 2


def test_ranks_that_may_not_read_each_other_stage_instead():
    apart = Plain(prefixes=[[], ["unshare", "--pid", "--fork"]])
    ended = apart.run(
        2, *job(programs.moves_more_than_the_workspace), env={"DENSECOLL_SHM_READ": "on"}
    )
    assert ended.check().count("is not permitted") == 2
