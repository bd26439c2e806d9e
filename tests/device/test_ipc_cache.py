"""An MPI whose cache of CUDA IPC handles could send stale data is never given device pointers."""

import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives._bootstrap import _launchers
from collectives._transports import _cuda_aware, _ipc_cache, _libmpi
from support import device, launch, programs
from support.stand_in_mpi import NO_CACHE, NUMBER, WORD, StandIn, replace_mpi_variables
from support.tensors import ramp, ramp_sum

CVAR = "CH4_IPC_GPU_HANDLE_CACHE"
VARIABLE = f"MPIR_CVAR_{CVAR}"
MVAPICH = "MVAPICH Version:        4.1"
AFFECTED = [
    ("MPICH Version:\t4.0.3", NUMBER, False),
    ("MPICH Version:      4.1.2", NUMBER, False),
    ("MPICH Version:      4.2.0", WORD, False),
    ("MPICH Version:      4.3.0", WORD, False),
    ("MVAPICH Version:      3.0", NUMBER, False),
    ("MVAPICH-Plus Version: 4.0", WORD, False),
    (MVAPICH, WORD, True),
    ("MVAPICH Version:      5.0", WORD, True),
]


def verdicts(mpi):
    return [_cuda_aware.detect(mpi.path, setting) for setting in ("auto", "on")]


@pytest.mark.parametrize(("version", "cache", "interposes"), AFFECTED)
@pytest.mark.parametrize("in_time", [True, False])
def test_cache_is_turned_off_or_else_tensors_are_staged(
    tmp_path, monkeypatch, version, cache, interposes, in_time
):
    replace_mpi_variables(monkeypatch, {})
    mpi = StandIn(tmp_path, version, cache=cache, interposes=interposes)
    steps = [lambda: _ipc_cache.turn_off(mpi.path), mpi.start]
    for step in steps if in_time else reversed(steps):
        step()
    assert mpi.sends_stale_data() != in_time
    for aware, why in verdicts(mpi):
        assert aware == in_time
        assert in_time or f"Set {VARIABLE}={'0' if cache == NUMBER else 'disabled'} when" in why


@pytest.mark.parametrize(
    ("version", "cache", "variable", "value", "remedy"),
    [
        (MVAPICH, WORD, VARIABLE, "generic", "disabled"),
        (MVAPICH, WORD, f"MVP_{CVAR}", "specialized", "disabled"),
        (MVAPICH, WORD, f"MPICH_{CVAR}", "disabled", None),
        ("MPICH Version: 4.1", NUMBER, f"MPIR_PARAM_{CVAR}", "1", "0"),
        ("MPICH Version: 4.2.3", WORD, f"MVP_{CVAR}", "generic", None),  # MPICH ignores that name.
    ],
)
def test_users_value_is_kept(tmp_path, monkeypatch, version, cache, variable, value, remedy):
    replace_mpi_variables(monkeypatch, {variable: value})
    mpi = StandIn(tmp_path, version, cache=cache)
    _ipc_cache.turn_off(mpi.path)
    mpi.start()
    assert mpi.sends_stale_data() == bool(remedy)
    for aware, why in verdicts(mpi):
        assert aware != bool(remedy)
        assert aware or why.endswith(f"{variable}={value} keeps it on. Set {variable}={remedy}")


@pytest.mark.parametrize("version", ["MPICH Version: 4.3.1", "Open MPI v5.0.6"])
def test_other_libraries_keep_their_cache(tmp_path, monkeypatch, version):
    replace_mpi_variables(monkeypatch, {})
    mpi = StandIn(tmp_path, version, cache=WORD)
    _ipc_cache.turn_off(mpi.path)
    mpi.start()
    assert VARIABLE not in os.environ and all(aware for aware, _ in verdicts(mpi))


@pytest.mark.parametrize(("cache", "remedy"), [(NO_CACHE, "LD_PRELOAD"), (WORD, VARIABLE)])
def test_any_library_that_interposes_cuda_free(tmp_path, monkeypatch, cache, remedy):
    replace_mpi_variables(monkeypatch, {"MV2_USE_CUDA": "1", "LD_PRELOAD": "libc.so.6"})
    mpi = StandIn(tmp_path, "MVAPICH2-GDR Version: 2.3.7", cache=cache, interposes=True)
    _ipc_cache.turn_off(mpi.path)
    mpi.start()
    assert all(not aware and f"Set {remedy}=" in why for aware, why in verdicts(mpi))
    monkeypatch.setenv(remedy, "disabled" if cache else f"libc.so.6:{mpi.path}")
    mpi.start()
    assert all(aware for aware, _ in verdicts(mpi))


def starts_mpi(with_mpi4py):
    """Only the last rank is too late, so a group without it takes device pointers."""
    if with_mpi4py:
        from mpi4py import MPI  # noqa: F401
    _launchers.job_id = lambda _: None  # The ranks then meet through MPI, where some are already.
    device.install()
    rank, last = programs.start(60), dist.get_world_size() - 1
    aware, why = _cuda_aware.detect(_libmpi.already_loaded().path, "on")
    assert aware == (rank < last), why
    for group, size in ((None, last + 1), (dist.new_group(range(last)), last)):
        if rank >= size:
            continue
        total = ramp(rank, 1 << 16)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            device.mirrored(dist.all_reduce)(total, group=group)
        assert torch.equal(total, ramp_sum(range(size), 1 << 16))
        assert (collectives.info(group).cuda.passed_through_bytes > 0) == (size == last)
        for warning in caught:
            programs.say(warning.message)


@pytest.mark.mock
def test_real_mvapich_however_it_is_started(named_mpi, device_env, tmp_path):
    """Its builds without CUDA have the variable too, and MPI_T gives the value in force."""
    mvapich = named_mpi("mvapich")
    (tmp_path / "libmpi.so.12").symlink_to(mvapich.library)  # The name that mpi4py's wheel needs.
    findable = (
        f"LD_LIBRARY_PATH={tmp_path}:{mvapich.library.parent}:{os.environ['LD_LIBRARY_PATH']}"
    )
    chosen = [findable, f"MPI4PY_LIBMPI={mvapich.library}"]
    ways = [
        ([], "", False),
        ([], "", True),
        (chosen, "", True),
        # The library then comes with the extension, as in a build that is linked to one MPI.
        ([findable, "MPI4PY_MPIABI=mpich"], "", True),
        (chosen, "from mpi4py import MPI; ", True),
    ]
    command = [mvapich.mpirun]
    for env, first, with_mpi4py in ways:
        program = first + launch.job(starts_mpi, with_mpi4py)[1]
        command += ["-n", "1", "env", *env, sys.executable, "-c", program, ":"]
    env = {
        "DENSECOLL_CUDA": "mpi",
        "DENSECOLL_MPI_CUDA": "on",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "MOCKGPU_UNIFIED": "1",
        **device_env,
    }
    output = launch.run(command[:-1], env).check()
    assert output.count("staged through host memory") == len(ways), output
    assert "on rank 4: its cache of CUDA IPC handles" in output and "overrides" not in output
