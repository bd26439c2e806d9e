"""Telling whether an MPI takes device pointers."""

import sys

import pytest

from collectives._transports import _cuda_aware
from collectives._transports._cuda_aware import detect
from support import launch, programs
from support.stand_in_mpi import StandIn, compile_library, replace_mpi_variables

MPICH = "MPICH Version:      5.0.2\nMPICH Device:       ch4:ofi ucx\nMPICH configure: --with-cuda"
MPICH_UCX = MPICH.replace("ofi ucx", "ucx ofi")
MVAPICH = "MVAPICH Version:      5.0\nMVAPICH configure:    --prefix=/opt"
PLUS = "MVAPICH Version:      5.0 MVAPICH-Plus\nMVAPICH configure:    --with-cuda=/usr/local/cuda"
MVAPICH2 = "MVAPICH2 Version      :\t2.3.7\nMVAPICH2 configure    :\t--disable-cuda"
GDR = "MVAPICH2-GDR Version      :\t2.3.7\nMVAPICH2 configure    :\t--enable-cuda"
CRAY = "MPI VERSION    : CRAY MPICH version 8.1.28.15 (ANL base 3.4a2)"
OPEN_4, OPEN_5 = "Open MPI v4.1.6, package: Open MPI", "Open MPI v5.0.6, package: Open MPI"
GTL, UCX_CUDA = "libmpi_gtl_cuda.so", "libuct_cuda.so"
CRAY_ON = {"MPICH_GPU_SUPPORT_ENABLED": "1"}
MUTE = {"answer": 0}


@pytest.mark.parametrize(
    ("version", "traits", "env", "aware", "reason"),
    [
        (OPEN_5, {}, {}, True, "says yes"),
        (OPEN_5, {}, {"UCX_TLS": "rc"}, True, "says yes"),
        (OPEN_5, {"pml": "ucx"}, {"UCX_TLS": "rc,sm"}, False, "UCX_TLS=rc,sm leaves out cuda_copy"),
        (OPEN_4, MUTE, {"MVP_ENABLE_GPU": "1"}, False, "says no"),
        (OPEN_4, {}, {"OMPI_MCA_btl": "^tcp"}, True, "opal_cuda_support is on, with the PML ob1"),
        (OPEN_4, {"opal": 0}, {}, False, "OMPI_MCA_opal_cuda_support=true"),
        (OPEN_4, {}, {"OMPI_MCA_btl": "self,vader"}, False, "leaves out smcuda"),
        (OPEN_4, {"pml": "cm"}, {}, False, "its PML cm"),
        (OPEN_4, {"pml": "ucx"}, {"UCX_TLS": "^dc"}, True, "with the PML ucx"),
        (OPEN_4, {"pml": "ucx", "absent": UCX_CUDA}, {}, False, "not loaded its CUDA module"),
        (MPICH, {}, {"UCX_TLS": "rc", "MVP_ENABLE_GPU": "0"}, True, "says yes"),
        (MPICH, {}, {"MPIR_CVAR_ENABLE_GPU": "0"}, False, "MPIR_CVAR_ENABLE_GPU is 0"),
        (MPICH, MUTE, {"MPIR_CVAR_ENABLE_GPU": "1"}, False, "says no"),
        (MPICH, {}, {"UCX_TLS": "rc", "MPIR_CVAR_CH4_NETMOD": "ucx"}, False, "leaves out"),
        (MPICH_UCX, {}, {"UCX_TLS": "rc", "MPIR_CVAR_CH4_NETMOD": "ofi"}, True, "says yes"),
        (MPICH_UCX, {}, {"UCX_TLS": "^cuda"}, False, "leaves out cuda_copy"),
        (MPICH_UCX, {}, {"UCX_TLS": "rc,cuda_ipc"}, False, "leaves out cuda_copy"),
        (MPICH_UCX, {}, {"UCX_TLS": "all"}, True, "says yes"),
        (MPICH_UCX, {}, {"UCX_TLS": launch.environment()["UCX_TLS"]}, True, "says yes"),
        ("Intel(R) MPI Library 2021.13", {"answer": None}, {}, False, "is missing"),
        (MVAPICH, {}, {}, True, "says yes"),
        (MVAPICH, {}, {"MVP_ENABLE_GPU": "0"}, False, "MVP_ENABLE_GPU is 0"),
        (MVAPICH, {}, {"MVP_ENABLE_GPU": "0", "MPIR_CVAR_ENABLE_GPU": "1"}, True, "says yes"),
        (MVAPICH + " --with-cuda=no --with-cuda-sm=90", MUTE, {}, False, "not built for CUDA"),
        (PLUS, MUTE, {"MVP_ENABLE_GPU": "1"}, True, "MVP_ENABLE_GPU is 1"),
        (PLUS, MUTE, {"MPIR_CVAR_ENABLE_GPU": "1"}, True, "MPIR_CVAR_ENABLE_GPU is 1"),
        (PLUS, {}, {"MVP_ENABLE_GPU": "1", "MPIR_CVAR_ENABLE_GPU": "0"}, False, "_GPU is 0"),
        (PLUS, {"gpus": 0}, {"MVP_ENABLE_GPU": "1"}, False, "as it does with no GPU"),
        (PLUS, MUTE, {}, False, "MPIR_CVAR_ENABLE_GPU=1 is not set"),
        (GDR, {"answer": None}, {"MV2_USE_CUDA": "1"}, True, "MV2_USE_CUDA is 1"),
        (GDR, {}, {}, False, "MV2_USE_CUDA=1 is not set"),
        (MVAPICH2, {"answer": None}, {"MV2_USE_CUDA": "1"}, False, "not built for CUDA"),
        (CRAY, {"answer": None}, CRAY_ON, True, "MPICH_GPU_SUPPORT_ENABLED is 1"),
        (CRAY, {"answer": None, "absent": GTL}, CRAY_ON, False, f"{GTL} is not loaded"),
        (CRAY, {"answer": None}, {}, False, "MPICH_GPU_SUPPORT_ENABLED=1 is not set"),
    ],
)
def test_vendors(tmp_path, monkeypatch, version, traits, env, aware, reason):
    traits = dict(traits)
    absent = traits.pop("absent", None)
    monkeypatch.setattr(_cuda_aware, "is_mapped", lambda name: name != absent)
    replace_mpi_variables(monkeypatch, env)
    mpi = StandIn(tmp_path, version, **traits)
    mpi.start()
    found, why = detect(mpi.path, "auto")
    assert found == aware and reason in why, why
    assert detect(mpi.path, "auto") == (found, why), "asking has changed the library's state"
    assert detect(mpi.path, "off" if aware else "on")[0] != aware


def test_real_libraries_without_cuda_say_no_whatever_is_switched_on(mpi):
    names = ["MV2_USE_CUDA", "MVP_ENABLE_GPU", "MPIR_CVAR_ENABLE_GPU", *CRAY_ON]
    output = mpi.run(
        1, *launch.job(programs.asks_mpi_about_cuda, dict.fromkeys(names, "1"))
    ).check()
    if "says yes" in output or "built for CUDA, but" in output:
        pytest.skip("this MPI was built for CUDA")
    assert output.count("(False, 'MPIX_Query_cuda_support says no") == 2


# MPICH under Cray's name. The GTL's symbol is bound as the library loads, and MPI_Init needs it.
CRAY_OVER_MPICH = f"""
#include <stdlib.h>
#include <string.h>
extern int gtl __attribute__((weak));
int PMPI_Init_thread(int*, char***, int, int*);
int MPI_Get_library_version(char* text, int* length) {{ strcpy(text, "{CRAY}"); return 0; }}
int MPI_Init_thread(int* count, char*** words, int required, int* provided) {{
  if (!&gtl) abort();
  return PMPI_Init_thread(count, words, required, provided);
}}
"""


@pytest.mark.parametrize("gtl", ["installed", "missing"])
def test_cray_gets_its_gtl_library_or_an_error_that_names_it(named_mpi, tmp_path, gtl):
    mpich = named_mpi("mpich")
    library = tmp_path / "ofi" / "gnu" / "12.3" / "lib" / "libmpi.so.12.0"
    library.parent.mkdir(parents=True)
    compile_library(CRAY_OVER_MPICH, library, mpich.library, f"-Wl,-rpath,{mpich.library.parent}")
    if gtl == "installed":
        (tmp_path / "gtl" / "lib").mkdir(parents=True)
        compile_library("int gtl;", tmp_path / "gtl" / "lib" / GTL)
    command = [
        *mpich.command(1),
        sys.executable,
        *launch.job(programs.asks_mpi_about_cuda, CRAY_ON),
    ]
    env = {**CRAY_ON, "DENSECOLL_CUDA": "mpi", "DENSECOLL_LIBMPI": str(library)}
    output = launch.run(command, env).output
    expected = {
        "installed": "(True, 'MPICH_GPU_SUPPORT_ENABLED is 1')",
        "missing": f"so Cray MPICH needs {GTL}, which is not loaded",
    }
    assert expected[gtl] in output
