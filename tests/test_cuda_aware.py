"""Telling whether an MPI takes device pointers."""

import subprocess

import pytest

from collectives._cuda_aware import detect
from support import programs
from support.launch import job

MVAPICH = "MVAPICH Version:      4.1\\nMVAPICH configure:    --prefix=/opt"
PLUS = "MVAPICH Version:      4.0 MVAPICH-Plus\\nMVAPICH configure:    --with-cuda=/usr/local/cuda"
MVAPICH2 = "MVAPICH2 Version      :\\t2.3.7\\nMVAPICH2 configure    :\\t--disable-cuda"
GDR = "MVAPICH2-GDR Version      :\\t2.3.7\\nMVAPICH2 configure    :\\t--enable-cuda"
CRAY = "MPI VERSION    : CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)"


def stand_in(folder, version, answer):
    """A library with MPI's version call, and unless `answer` is None, its query."""
    source = "#include <string.h>\n"
    source += (
        f'int MPI_Get_library_version(char* t, int* n) {{ strcpy(t, "{version}"); return 0; }}\n'
    )
    if answer is not None:
        source += f"int MPIX_Query_cuda_support(void) {{ return {answer}; }}\n"
    library = folder / "libstand_in.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True
    )
    return str(library)


@pytest.mark.parametrize(
    ("version", "answer", "env", "aware", "reason"),
    [
        ("Open MPI v5.0.6", 1, {}, True, "says yes"),
        ("Open MPI v4.1.4", 0, {"MVP_ENABLE_GPU": "1"}, False, "says no"),
        ("MPICH Version: 4.3.0", 1, {}, True, "says yes"),
        ("Intel(R) MPI Library 2021.13", None, {}, False, "is missing"),
        (MVAPICH, 1, {}, True, "says yes"),
        (MVAPICH, 1, {"MVP_ENABLE_GPU": "0"}, False, "MVP_ENABLE_GPU is 0"),
        (MVAPICH + " --with-cuda=no", 0, {"MVP_ENABLE_GPU": "1"}, False, "not built for CUDA"),
        (PLUS, 0, {"MVP_ENABLE_GPU": "1"}, True, "MVP_ENABLE_GPU is 1"),
        (PLUS, 0, {}, False, "MVP_ENABLE_GPU=1 is not set"),
        (GDR, None, {"MV2_USE_CUDA": "1"}, True, "MV2_USE_CUDA is 1"),
        (GDR, 1, {}, False, "MV2_USE_CUDA=1 is not set"),
        (MVAPICH2, None, {"MV2_USE_CUDA": "1"}, False, "not built for CUDA"),
        (CRAY, None, {"MPICH_GPU_SUPPORT_ENABLED": "1"}, True, "MPICH_GPU_SUPPORT_ENABLED is 1"),
        (CRAY, None, {}, False, "MPICH_GPU_SUPPORT_ENABLED=1 is not set"),
    ],
)
def test_vendors(tmp_path, version, answer, env, aware, reason):
    library = stand_in(tmp_path, version, answer)
    found, why = detect(library, "auto", env)
    assert found == aware and reason in why
    assert detect(library, "off" if aware else "on", env)[0] != aware


def test_real_libraries_without_cuda_say_no_whatever_is_switched_on(mpi):
    switches = dict.fromkeys(["MV2_USE_CUDA", "MVP_ENABLE_GPU", "MPICH_GPU_SUPPORT_ENABLED"], "1")
    output = mpi.run(1, *job(programs.asks_mpi_about_cuda, switches)).check()
    if "True" in output and "says yes" in output:
        pytest.skip("this MPI is CUDA-aware")
    assert output.count("(False, 'MPIX_Query_cuda_support says no") == 2
