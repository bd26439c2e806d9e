"""Settings, and telling launchers apart."""

import os

import pytest

from collectives import Options, _extension, _settings
from collectives._bootstrap import _launchers
from support.launch import ROOT


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("DENSECOLL_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("64K", 65536), (" 64 mib ", 64 << 20), ("1.5GB", 3 << 29), ("8b", 8)],
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("DENSECOLL_WORKSPACE", text)
    assert _settings.resolve()["workspace"] == size


@pytest.mark.parametrize("text", ["0", "-1", "1e6", "M", "16 megs", "9999999G"])
def test_bad_sizes(monkeypatch, text):
    monkeypatch.setenv("DENSECOLL_WORKSPACE", text)
    with pytest.raises(ValueError, match=f"DENSECOLL_WORKSPACE is '{text}', but must be a size"):
        _settings.resolve()


def test_options_come_before_variables_and_defaults(monkeypatch):
    monkeypatch.setenv("DENSECOLL_REDUCE", " Exact")
    monkeypatch.setenv("DENSECOLL_WORKSPACE", "1M")
    monkeypatch.setenv("DENSECOLL_CPU", "")
    settings = _settings.resolve(Options(workspace=2048))
    assert (settings["workspace"], settings["reduce"], settings["cpu"]) == (2048, "exact", "auto")


def test_native_reductions_must_be_chosen_by_all_ranks(monkeypatch):
    monkeypatch.setenv("DENSECOLL_REDUCE", "Native")
    assert _settings.shared(_settings.resolve())["reduce"] == "native"


@pytest.mark.parametrize(
    ("text", "level"),
    [("1", "info"), ("True", "info"), (" on", "info"), ("yes", "info"), ("0", "off")],
)
def test_the_log_is_also_a_switch(monkeypatch, text, level):
    monkeypatch.setenv("DENSECOLL_LOG", text)
    assert _settings.resolve()["log"] == level
    assert _settings.resolve(Options(log=level == "off"))["log"] != level


def test_bad_options():
    with pytest.raises(
        ValueError, match=r"Options.reduce is 'fast', but must be one of auto, exact"
    ):
        Options(reduce="fast")
    with pytest.raises(TypeError, match=r"must be a collectives\.Options, not dict"):
        _settings.resolve({"reduce": "exact"})


def test_misspelt_variable(monkeypatch):
    monkeypatch.setenv("DENSECOLL_WORKSPCE", "1M")
    with pytest.warns(
        UserWarning, match=r"WORKSPCE is not a setting. Did you mean DENSECOLL_WORKSPACE\?.*_LOG"
    ):
        _settings.resolve()


def test_variable_in_the_wrong_case(monkeypatch):
    monkeypatch.setenv("densecoll_cpu", "gloo")
    (message,) = _settings.unknown_variables()
    assert "densecoll_cpu is not a setting. Did you mean DENSECOLL_CPU?" in message


@pytest.mark.parametrize(("text", "value"), [("1", "on"), (" TRUE", "on"), ("No ", "off")])
def test_switches(monkeypatch, text, value):
    monkeypatch.setenv("DENSECOLL_SHM_READ", text)
    assert _settings.resolve()["shm_read"] == value


def test_avx512_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(_extension._C, "instruction_sets", lambda: ["avx512", "avx2", "portable"])
    assert [*map(_extension.instruction_set, ("auto", "avx512"))] == ["avx2", "avx512"]


def test_instruction_set_that_the_processor_lacks(monkeypatch):
    monkeypatch.setattr(_extension._C, "instruction_sets", lambda: ["portable"])
    assert _extension.instruction_set("auto") == "portable"
    with pytest.raises(ValueError, match=r"cannot run the avx2 kernels.*one of auto, portable"):
        _extension.instruction_set("avx2")


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert all(f"`{_settings.variable(name)}`" in page for name in _settings.resolve())


BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
STEP = {**BATCH, "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
PMI = {"PMI_RANK": "3", "PMI_SIZE": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in [("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "2")]
}


@pytest.mark.parametrize(
    ("env", "want"),
    [
        ({}, None),
        (BATCH, None),
        (STEP, ("srun", 5, 8, 1)),
        ({**STEP, "PMI_RANK": "5", "PMI_SIZE": "8"}, ("srun", 5, 8, 1)),
        ({**STEP, "TORCHELASTIC_RUN_ID": "none"}, None),
        ({**STEP, **PMI, "MPI_LOCALRANKID": "0"}, ("Hydra", 3, 4, 0)),
        ({**STEP, **OPEN_MPI}, ("Open", 3, 4, 2)),
        (PMI, ("a", 3, 4, None)),
    ],
)
def test_launcher_detection(env, want):
    found = _launchers.detect(env)
    assert want == (
        found and (found.kind.name.split()[0], found.rank, found.size, found.local_rank)
    )
