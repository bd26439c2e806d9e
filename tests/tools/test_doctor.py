"""`densecoll doctor`: what it finds, the remedies that it gives, and how it exits."""

import functools
import os
import re
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import _settings
from collectives._extension import _C
from collectives._harness import launch as harness
from collectives._transports import _libmpi
from collectives.cli import main
from collectives.doctor import gpus, settings
from collectives.doctor import mpi as mpi_checks
from support import launch
from support.launch import Plain

# As launch.job does, to start sooner.
START = "import gc, sys; gc.disable(); from collectives.cli import main; gc.freeze()"
DOCTOR = ["-c", f"{START}; sys.exit(main(['doctor', *sys.argv[1:]]))"]
PASSED = "passed all_reduce, all_gather, reduce_scatter, broadcast, send/recv"


def says(output, topic, pattern):
    """Whether one of the topic's findings, with its further lines, starts with the pattern."""
    found = re.findall(rf"^{topic} +(.*(?:\n {{15}}.*)*)", output, re.MULTILINE)
    return any(re.match(pattern, text, re.DOTALL) for text in found)


def is_one_report(output, ending):
    return (
        len(re.findall("^torch ", output, re.MULTILINE)) == output.count(f"\n{ending}\n") == 1
        and "Traceback" not in output
        and "Warning" not in output
    )


def telling_status(*command):
    """Runs the command and prints its status, which a launcher would merge with the others'."""
    return ["sh", "-c", '"$@"; echo "exit status $?"', "sh", *command]


@pytest.fixture
def environment(monkeypatch):
    """Gives this process the variables of a test's job, and some more."""

    def change(**extra):
        wanted = launch.environment(extra)
        for name in os.environ.keys() - wanted.keys():
            monkeypatch.delenv(name)
        for name, value in wanted.items():
            monkeypatch.setenv(name, value)

    return change


def test_alone(any_mpi):
    env = {
        "DENSECOLL_LIBMPI": str(any_mpi.library),
        "PATH": f"{any_mpi.mpirun.parent}:{os.environ['PATH']}",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
    output = launch.run([sys.executable, "-m", "collectives", "doctor"], env).check()
    assert is_one_report(output, "No problems found.")
    assert says(output, "torch", re.escape(torch.__version__))
    assert says(output, "backend", "programs must `import collectives`")
    assert says(output, "CPU kernels", _C.instruction_sets()[0])
    assert says(output, "launcher", "none$")
    assert says(output, "MPI", f".* at {re.escape(str(any_mpi.library))}, from DENSECOLL_LIBMPI")
    assert says(output, "mpirun", f"{re.escape(str(any_mpi.mpirun))} .* matches the library")
    assert says(output, "MPI threads", "MPI_THREAD_MULTIPLE")
    assert says(output, "CUDA-aware MPI", "(yes|no), since ")
    assert says(output, "/dev/shm", r"\d+ MiB free, which is room for MPI")
    assert says(output, "shared memory", "works")
    assert says(output, "CPU transport", r"shm \(all ranks are on one host")
    assert says(output, "CPU self-test", PASSED)


def test_alone_goes_on_after_each_problem(named_mpi, environment, tmp_path, monkeypatch, capsys):
    (tmp_path / "collectives.py").write_text("raise SystemExit('the wrong one')")
    monkeypatch.chdir(tmp_path)
    environment(
        DENSECOLL_CPU="mpi",
        DENSECOLL_AGREE="never",
        DENSECOLL_LIBMPI=str(named_mpi("openmpi").library),
        OMPI_MCA_pml="absent",  # MPI_Init aborts.
        PATH=f"{named_mpi('mpich').mpirun.parent}:{os.environ['PATH']}",
    )
    assert main(["doctor", "--timeout", "45"]) == 1
    output = capsys.readouterr().out
    assert is_one_report(output, "4 problems found."), output
    assert says(output, "backend", "PROBLEM: .*/collectives.py hides the package.*Rename it")
    assert says(output, "settings", "PROBLEM: DENSECOLL_AGREE is 'never'")
    assert says(output, "mpirun", "PROBLEM: .* is Hydra, and does not match.*own mpirun")
    assert says(output, "MPI", "Open MPI ")
    assert says(output, "MPI", "PROBLEM: rank 0 .*> .*set DENSECOLL_LIBMPI")
    assert says(output, "ranks", "2 started on this host, without DENSECOLL_CPU")
    assert says(output, "CPU self-test", PASSED)


def test_under_mpirun(any_mpi):
    """The self-test must keep the promise that `assume` makes."""
    output = any_mpi.run(2, *DOCTOR, env={"DENSECOLL_AGREE": "assume"}).check()
    assert is_one_report(output, "No problems found.")
    assert says(output, "ranks", "2 on 1 host, which all found the above")
    assert says(output, "/dev/shm", "has room for MPI")
    assert says(output, "CPU transport", r"mpi \(DENSECOLL_CPU=mpi")
    assert says(output, "CPU self-test", PASSED)


def test_report_has_what_only_one_rank_finds_and_outlives_the_job(mpi):
    doctor = [*launch.forked_python(), *DOCTOR]
    odd = ["env", "DENSECOLL_MPI_CUDA=on", "DENSECOLL_REDUCE=fast", "DENSECOLL_CPUS=2", *doctor]
    ended = launch.run([*mpi.command(1), *doctor, ":", "-n", "1", *odd])
    output = ended.output
    assert ended.status == 1 and is_one_report(output, "2 problems found."), output
    assert says(output, "MPI", f".*{mpi.library.name}, beside the launcher")
    assert says(output, "MPI", "matches the launcher, and sees its 2 ranks")
    assert says(output, "settings", "rank 0: the defaults")
    assert says(output, "settings", "PROBLEM on rank 1: DENSECOLL_REDUCE .* auto, exact")
    assert says(output, "settings", "PROBLEM on rank 1: DENSECOLL_CPUS is not a setting")
    assert says(output, "CUDA-aware MPI", "rank 1: yes, since DENSECOLL_MPI_CUDA is on; otherwise")
    assert says(output, "CPU self-test", PASSED)
    assert "ends the job" not in output, "MPI was aborted"


def test_on_two_hosts():
    hosts = Plain(prefixes=[["env", f"DENSECOLL_HOST_ID={host}"] for host in "aba"])
    output = hosts.run(3, *DOCTOR).check()
    assert says(output, "topology", re.escape("2 hosts of 1 to 2 ranks ([0, 2], [1])"))
    assert says(output, "CPU transport", r"shm\+gloo") and says(output, "CPU self-test", PASSED)


def test_under_torchrun():
    output = launch.run([*launch.forked_python(), *launch.torchrun(2), *DOCTOR]).check()
    assert is_one_report(output, "No problems found.")
    assert says(output, "launcher", "torchrun, with 2 ranks")
    assert says(output, "CPU self-test", PASSED)


def doctor_with_faults():
    """There is no room for shared memory, and on rank 1 two operations go slightly wrong."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    all_reduce, reduce_scatter = dist.all_reduce, dist.reduce_scatter

    def is_off_by_one(tensor, op, group):
        all_reduce(tensor, op, group=group)
        tensor[1, 2, 3, 4] += 1

    def writes_between_elements(output, inputs, op, group):
        reduce_scatter(output, inputs, op, group=group)
        output.as_strided([1], [1], 1).zero_()

    if os.environ["SLURM_PROCID"] == "1":
        dist.all_reduce, dist.reduce_scatter = is_off_by_one, writes_between_elements
    sys.exit(main(["doctor"]))


def test_self_test_and_shared_memory_can_fail_and_then_every_rank_does():
    step = 'SLURM_PROCID=$RANK SLURM_LOCALID=$RANK SLURM_STEP_NUM_TASKS=2 exec env -u RANK "$@"'
    srun = Plain(prefixes=[telling_status("sh", "-c", step, "sh")] * 2)
    output = srun.run(2, *launch.job(doctor_with_faults)).output
    assert is_one_report(output, "3 problems found."), output
    assert output.count("exit status 1") == 2
    assert says(output, "launcher", "srun, with 2 ranks")
    assert says(output, "shared memory", "PROBLEM: .*File too large.*ulimit -f")
    assert says(output, "CPU transport", r"gloo \(.*not shm, since")
    assert says(output, "CPU self-test", "PROBLEM on rank 1: all_reduce got 1 value wrong.*Try")
    assert says(output, "CPU self-test", "PROBLEM on rank 1: reduce_scatter got 1 value wrong")
    assert says(output, "CPU self-test", f"rank 0: {PASSED}")


def test_launcher_and_library_of_different_families(named_mpi):
    env = {"DENSECOLL_LIBMPI": str(named_mpi("openmpi").library)}
    ended = named_mpi("mpich").run(2, *DOCTOR, env=env)
    assert ended.status == 1 and is_one_report(ended.output, "1 problem found."), ended.output
    assert says(ended.output, "MPI", "PROBLEM: .*do not match.*Hydra.*Open MPI.*own mpirun")
    assert says(ended.output, "MPI", "PROBLEM on rank 1: .*do not match")


def test_rank_that_never_comes(any_mpi):
    doctor = [*launch.forked_python(), *DOCTOR, "--timeout", "2"]
    ended = launch.run([*any_mpi.command(1), *doctor, ":", "-n", "1", "sleep", "80"], timeout=60)
    assert ended.status != 0 and is_one_report(ended.output, "1 problem found."), ended.output
    assert says(ended.output, "ranks", "PROBLEM: meeting .* 2 s waiting for rank 1.*on every rank")


@pytest.mark.parametrize(
    ("stamp", "cause"),
    [(None, "is not built"), ("2.0.0", "built for torch 2.0.0"), (torch.__version__, "not load")],
    ids=["missing", "stale", "broken"],
)
def test_extension_that_cannot_be_used(tmp_path, stamp, cause):
    package, built = tmp_path / "collectives", shutil.ignore_patterns("*.so", "_built_for.txt")
    shutil.copytree(Path(collectives.__file__).parent, package, ignore=built)
    (package / "_C.so").write_text("not a library")
    if stamp:
        (package / "_built_for.txt").write_text(stamp)
    ended = launch.run([sys.executable, *DOCTOR], {"DENSECOLL_CPU": "tcp"}, cwd=tmp_path)
    assert ended.status == 1 and is_one_report(ended.output, "2 problems found."), ended.output
    assert says(ended.output, "build", f"PROBLEM: .*{cause}.* -m pip install --no-cache-dir")
    assert says(ended.output, "settings", "PROBLEM: DENSECOLL_CPU is 'tcp'")


def test_every_bad_setting_and_unknown_name_is_reported(environment):
    names = [
        _settings.variable(name) for name in _settings._DECLARED.keys() - {"libmpi", "host_id"}
    ]
    environment(**dict.fromkeys([*names, "DENSECOLL_A", "densecoll_cpu"], "?"))
    with pytest.warns(UserWarning), settings.without_mistakes() as (values, findings):
        assert values["cpu"] == "auto"
    problems = {finding.text.split()[0]: finding.text for finding in findings if finding.problem}
    assert problems.keys() == {*names, "DENSECOLL_A", "densecoll_cpu"}
    assert "one of auto, shm, mpi, gloo" in problems["DENSECOLL_CPU"]
    assert "DENSECOLL_WORKSPACE" in problems["DENSECOLL_A"]
    assert os.environ["DENSECOLL_CPU"] == "?"


SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("env", "remedy"),
    [
        ({}, None),
        ({**SRUN, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, None),
        (SRUN, "set MASTER_ADDR and MASTER_PORT"),
        ({"DENSECOLL_CUDA": "mpi"}, "unset DENSECOLL_CUDA"),
    ],
)
def test_no_mpi_is_a_problem_only_if_one_is_needed(environment, monkeypatch, env, remedy):
    environment(**env)
    for search in ("already_loaded", "nearest", "_first"):
        monkeypatch.setattr(_libmpi, search, lambda *_: None)
    found = mpi_checks.library(_settings.resolve())
    assert found.problem == bool(remedy)
    assert (remedy or "none is needed") in found.text


def test_mpirun_of_another_mpi_brings_its_own_library(mpi, monkeypatch):
    monkeypatch.setenv("PATH", f"{mpi.mpirun.parent}:{os.environ['PATH']}")
    other = SimpleNamespace(path=__file__, is_open_mpi=mpi.name != "openmpi")
    monkeypatch.setattr(_libmpi, "already_loaded", lambda: other)
    found = mpi_checks.mpirun("")
    assert not found.problem and f"would load {mpi.library} instead" in found.text


@pytest.mark.parametrize("kernels", [False, True])
def test_gpu_needs_the_kernels(monkeypatch, kernels):
    gpu = SimpleNamespace(name="H100", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(_C, "has_kernels", lambda device: kernels)
    output = "\n".join(map(str, gpus.findings("auto", built=True)))
    assert "2 x H100 (sm_90)" in output
    assert says(output, "CUDA", "PROBLEM: .*without nvcc.*Rebuild") != kernels
    assert gpus.can_test() == kernels


@pytest.mark.parametrize("setting", ["auto", "nccl", "host"])
def test_no_gpu_is_a_problem_only_if_a_setting_asks_for_one(monkeypatch, setting):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert next(gpus.findings(setting, built=True)).problem == (setting != "auto")


def one_rank_dies(folder):
    store, rank, _ = next(dist.rendezvous("env://"))
    (folder / str(rank)).write_text(str(os.getpid()))
    store.set(f"{rank} is here", "")
    store.wait([f"{1 - rank} is here"])
    signal.raise_signal(9) if rank == 1 else time.sleep(80)


def test_rank_that_dies_is_named_and_its_peer_is_ended(tmp_path):
    ended = harness.run(functools.partial(one_rank_dies, tmp_path), 2)
    assert ended == (-9, "rank 1 was ended by signal 9 (Killed).")
    assert not Path("/proc", (tmp_path / "0").read_text()).exists()


def test_job_that_overruns_is_ended():
    ended = harness.run(functools.partial(time.sleep, 80), 1, seconds=0.1)
    assert ended == (1, "the job did not end within 0.1 s.")


@pytest.mark.parametrize("text", ["0", "nan", "inf", "soon"])
def test_bad_timeout(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--timeout", text])
    assert "is not a number from" in capsys.readouterr().err
