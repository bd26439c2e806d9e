"""Jobs under real Slurm, on two hosts made of namespaces. `make test-slurm` runs these, as root.

As on Debian, each host's own name means 127.0.1.1.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support import launch, programs
from support.hosts import ADDRESSES, OVER_VETH, two_hosts
from support.launch import ROOT, job
from support.pool import eventually
from test_doctor import DOCTOR, is_one_report, says

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1({addresses[0]})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS=/dev/shm
NodeName=node1 NodeAddr={addresses[0]} CPUs=4
NodeName=node2 NodeAddr={addresses[1]} CPUs=4
PartitionName=all Nodes=node[1-2] Default=YES
"""
REPORT = [sys.executable, *job(programs.says_its_transport)]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command on the first host. Everything on a host ends with its daemon."""
    if not shutil.which("slurmd"):
        pytest.fail("needs Debian's slurmctld, slurmd, slurm-client and libpmix-dev")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, addresses=ADDRESSES))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = OVER_VETH | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "",
        "GLOO_SOCKET_IFNAME": "",
    }
    with two_hosts(folder) as hosts, contextlib.ExitStack() as stack:

        def on(index, *command):
            names = {1 - index: ADDRESSES[1 - index], index: "127.0.1.1"}
            return hosts.named(index, names, *command)

        def run(*command, more=None, cwd=None):
            return launch.run(on(0, *command), env | (more or {}), timeout=180, cwd=cwd)

        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        for index, daemon in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]:
            reaping = ["sh", "-c", f"{daemon} -D & wait"]
            stack.enter_context(launch.Job(on(index, *apart, *reaping), env))
        eventually(lambda: run("sinfo", "-h", "-t", "idle", "-o", "%D").output.strip() == "2")
        yield run


@pytest.mark.parametrize(
    ("flags", "transport"),
    [
        ("--mpi=none -N 1 -n 2", "shm, no MPI"),
        ("--mpi=none -N 2 -n 3", "shm+gloo, no MPI"),
        ("--mpi=pmi2 -N 1 -n 2", "shm, no MPI"),
        ("--mpi=pmi2 -N 2 -n 3", "shm+mpi, MPI loaded"),
        ("--mpi=pmix -N 1 -n 1", "shm, no MPI"),
        ("--mpi=pmix -N 2 -n 2", "gloo, MPI loaded"),
        ("--mpi=none -m arbitrary -w node2,node1 -n 2", "gloo, no MPI"),
    ],
)
def test_srun(slurm, flags, transport):
    output = slurm("srun", *flags.split(), *REPORT).check()
    assert output.splitlines().count(transport) == int(flags[-1]), output
    assert "Warning" not in output


def test_nodes_whose_names_have_no_address(slurm):
    script = 'mount --bind /dev/null /etc/hosts && exec "$@"'
    nameless = ["unshare", "--mount", "sh", "-c", script, "sh"]
    assert slurm("srun", "-N", "2", *nameless, *REPORT).check().count("gloo, no MPI") == 2


def test_two_programs_in_one_step(slurm):
    """The first uses up the connection to the launcher."""
    twice = ["sh", "-c", '"$@" && "$@"', "sh"]
    lines = slurm("srun", "--mpi=pmi2", "-N", "2", *twice, *REPORT).check().splitlines()
    assert lines.count("mpi, MPI loaded") == lines.count("gloo, MPI loaded") == 2


def test_open_mpi_takes_pmix(slurm, named_mpi):
    library = {"DENSECOLL_LIBMPI": str(named_mpi("openmpi").library)}
    for kind, transport in [("pmix", "mpi"), ("pmi2", "gloo")]:
        output = slurm("srun", f"--mpi={kind}", "-N", "2", *REPORT, more=library).check()
        assert output.splitlines().count(f"{transport}, MPI loaded") == 2, output


def test_mpi_that_is_needed_and_cannot_start_is_explained(slurm):
    step, needed = ["srun", "--mpi=pmix", "-N", "2"], {"DENSECOLL_CPU": "mpi"}
    ended = slurm(*step, *REPORT, more=needed)
    assert ended.status != 0 and ended.output.count("Use `srun --mpi=pmi2`") == 2, ended.output
    output = slurm(*step, sys.executable, *DOCTOR, more=needed).output
    assert says(output, "MPI", "PROBLEM: .*lacks PMIx.*--mpi=pmi2"), output
    output = slurm(*step, sys.executable, *DOCTOR).check()
    assert is_one_report(output, "No problems found."), output
    assert says(output, "MPI", "not needed here.*lacks PMIx")


def sbatch(slurm, folder, script):
    (folder / "train.py").write_text(REPORT[-1])
    (folder / "job.sh").write_text(script)
    ended = slurm("sbatch", "--wait", "--output=log", "job.sh", cwd=folder)
    assert ended.status == 0, ended.output + (folder / "log").read_text()
    return (folder / "log").read_text()


def test_the_docs_batch_script(slurm, tmp_path):
    (script,) = re.findall(r"```sh\n(#!.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
    assert sbatch(slurm, tmp_path, script).count("shm+gloo, no MPI") == 4


def test_torchrun_in_a_batch_script(slurm, tmp_path):
    torchrun = (
        "torchrun --nnodes 2 --nproc-per-node 2 --master-addr node1 --node-rank $SLURM_NODEID"
    )
    step = shlex.join(["srun", "--mpi=pmix", "sh", "-c", f"{torchrun} train.py"])
    output = sbatch(slurm, tmp_path, f"#!/bin/sh\n#SBATCH --nodes=2\n{step}\n")
    assert output.count("shm+gloo, no MPI") == 4


@pytest.mark.parametrize("flags", [[], ["--compare", "mpi4py"]])
def test_the_benchmark_starts_its_ranks_in_a_step_of_one_task(slurm, flags):
    bench = ["densecoll", "bench", "all_reduce", "-N", "2", "-b", "4K", "-e", "4K", *flags]
    assert ", ranks 2," in slurm("srun", "--mpi=pmix", "-n", "1", *bench).check()
