import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from support import launch

sys.path += map(str, launch.FOLDERS)  # Test modules import each other, as they do on a rank.

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

# Pools on stated hosts, with a letter for each rank's: the launcher's kind, and the settings.
CLUSTERS = {
    "cluster": ("auto", {"TEST_HOSTS": "abba"}),
    "cluster_mpi": ("any_mpi", {"DENSECOLL_CPU": "auto", "TEST_HOSTS": "abac"}),
}
# Pools whose collectives run on a device: the transport on the host, and the settings.
ROUTES = {
    "nccl": ("shm", {"DENSECOLL_CUDA": "nccl"}),
    "agreeing": ("shm", {"DENSECOLL_CUDA": "nccl", "DENSECOLL_AGREE": "always"}),
    "staged": ("shm", {"DENSECOLL_CUDA": "host"}),
    "staged_gloo": ("gloo", {"DENSECOLL_CUDA": "host"}),
    "staged_cluster": ("auto", {"DENSECOLL_CUDA": "host", "TEST_HOSTS": "abab"}),
    "staged_mpi": (
        "any_mpi",
        {"DENSECOLL_CPU": "shm", "DENSECOLL_CUDA": "mpi", "DENSECOLL_MPI_CUDA": "off"},
    ),
    "aware": ("aware_mpi", {"DENSECOLL_CUDA": "mpi"}),
}
ALL_POOLS = [
    (name, size)
    for name in ("shm", "gloo", *launch.NAMES, *CLUSTERS, *ROUTES)
    for size in ((3, 4) if "cluster" in name else (1, 2, 3, 4))
]
# Every transport, and between them every size.
USUAL_POOLS = (
    "shm-1,shm-2,shm-3,gloo-4,mpich-3,mvapich-3,openmpi-2,cluster-4,"
    "nccl-3,agreeing-2,staged-3,staged_gloo-2,staged_cluster-3,staged_mpi-2,aware-3"
)


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="fail if an MPI is absent, and also test installing, which needs a package index",
    )
    parser.addoption("--pools", default=USUAL_POOLS, help="such as shm-2,mpich-3, or all, or none")
    parser.addoption("--cases", type=int, default=40, help="random cases of each form, on a pool")
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda"],
        help="cuda adds the tests that need a GPU, which under tests/mockgpu/run is the mock",
    )


def pytest_configure(config):
    assert "support.device" not in sys.modules, "it has read TEST_DEVICE too early"
    _chosen_pools(config)  # A wrong name is an error at once.
    chosen = {"max_examples": config.getoption("--cases")}
    if config.getoption("--device") == "cuda":
        os.environ["TEST_DEVICE"] = "cuda"  # For the kernels, which are tested in this process.
        # Shrinking a failure starts new ranks for each step, which would use up the run's time.
        chosen["phases"] = [Phase.generate]
    settings.register_profile("seeded", SEEDED, **chosen)
    settings.load_profile("seeded")
    launch.share_fork_servers()  # Before the workers start, so that they inherit it.
    if launch.MOCK_HOME:  # Each worker has a folder, for its own faults and those of its jobs.
        os.environ["MOCKGPU_FAULTS"] = tempfile.mkdtemp(dir=os.environ["MOCKGPU_TMP"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fails a test in which the mock GPU has reported a fault, in any process."""
    try:
        return (yield)
    finally:
        reports = list(Path(os.environ["MOCKGPU_FAULTS"]).iterdir()) if launch.MOCK_HOME else []
        text = "".join(report.read_text() for report in reports)
        for report in reports:
            report.unlink()
        if reports:
            pytest.fail(f"the mock GPU reports:\n{text}", pytrace=False)


pytest_runtest_teardown = pytest_runtest_call  # A pool's ranks exit there.


def _mpi(request, name):
    return _present(request, launch.installed().get(name), name)


def _present(request, found, name):
    if found is None:
        absent = pytest.fail if request.config.getoption("--full") else pytest.skip
        absent(f"{name} is not installed; `make mpis` installs it")
    return found


@pytest.fixture(scope="session", params=launch.NAMES)
def mpi(request):
    """Each MPI in turn."""
    return _mpi(request, request.param)


@pytest.fixture(scope="session")
def named_mpi(request):
    return lambda name: _mpi(request, name)


@pytest.fixture(scope="session")
def any_mpi(request):
    """For what does not depend on the MPI."""
    return _mpi(request, next(iter(launch.installed()), launch.NAMES[0]))


@pytest.fixture(scope="session")
def aware_mpi(request):
    """An MPI that takes device pointers."""
    return _present(request, launch.cuda_aware(), "a CUDA-aware MPI")


@pytest.fixture(scope="session")
def device_env():
    """The variables that give a rank the device under test."""
    return {"TEST_DEVICE": "cuda"}


def _chosen_pools(config):
    words = config.getoption("--pools")
    if words in ("all", "none"):
        return ALL_POOLS if words == "all" else []
    names, pools = {name for name, _ in ALL_POOLS}, [w.rpartition("-") for w in words.split(",")]
    if not all(name in names and size.isdigit() for name, _, size in pools):
        raise pytest.UsageError(f"--pools takes NAME-SIZE, with a name in {sorted(names)}")
    return [(name, int(size)) for name, _, size in pools]


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames:
        pools = _chosen_pools(metafunc.config) or ALL_POOLS[:1]  # That one is dropped again.
        ids = [f"{name}-{size}" for name, size in pools]
        metafunc.parametrize("ranks", pools, indirect=True, ids=ids, scope="session")


@pytest.fixture(scope="session")
def ranks(request):
    """A pool of live ranks. If it has a device, collectives run on twins of the CPU tensors."""
    from support.pool import Pool  # It imports support.device, which reads TEST_DEVICE.

    name, size = request.param
    transport, env = (ROUTES | CLUSTERS).get(name, (name, {}))
    if transport in launch.NAMES:
        launcher = _mpi(request, transport)
    elif transport.endswith("_mpi"):
        launcher = request.getfixturevalue(transport)
    else:
        launcher = launch.Plain(transport)
    if name in ROUTES:
        env = {**env, **request.getfixturevalue("device_env")}
    with Pool(launcher, size, env, launch.SLOW_IMPORTS) as pool:
        pool.name = name
        yield pool


@pytest.fixture
def peers(ranks):
    """The same, where there are at least two."""
    return ranks


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        pytest.skip("making namespaces needs root")


_KINDS = {
    "host": {"shm", "gloo", *launch.NAMES, *CLUSTERS},
    "flat": {"shm", "gloo", *launch.NAMES},
    "mpi": set(launch.NAMES),
    "staging": {"staged", "staged_gloo", "staged_cluster", "staged_mpi", "aware"},
}


def _suits_models(config, item, name, size):
    """A test marked `models` needs a device that can compute, and `size` ranks if it names one.

    Each pool that runs one takes seconds to import torch's compiler. So unless --pools chooses
    others, the test runs only on the host pools that it names in `usually`.
    """
    mark = item.get_closest_marker("models")
    if mark is None:
        return True
    if mark.kwargs.get("size", size) != size:
        return False
    if name in ROUTES:
        return True
    usually = mark.kwargs["usually"].split(",")
    return config.getoption("--pools") != USUAL_POOLS or f"{name}-{size}" in usually


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in its own hook.
def pytest_collection_modifyitems(config, items):
    """Keeps a test on the chosen pools that have a name or kind in each of its `pools` marks."""
    chosen = _chosen_pools(config)

    def applies(item):
        if "ranks" not in item.fixturenames:
            return True
        name, size = item.callspec.params["ranks"]
        marks = [mark.args for mark in item.iter_markers("pools")]
        return (
            (name, size) in chosen
            and (size > 1 or "peers" not in item.fixturenames)
            and all(size >= mark.args[0] for mark in item.iter_markers("min_ranks"))
            and all(any(name in _KINDS.get(kind, {kind}) for kind in mark) for mark in marks)
            # Random cases cover that setting on "nccl".
            and (name != "agreeing" or marks or item.get_closest_marker("models"))
            # test_two_level.py covers the rest on more topologies.
            and (name != "cluster" or marks or config.getoption("--pools") != USUAL_POOLS)
            and _suits_models(config, item, name, size)
        )

    def has_its_device(item):
        if not item.get_closest_marker("device"):
            return True
        excluded = item.get_closest_marker("real_gpu" if launch.MOCK_HOME else "mock")
        return config.getoption("--device") == "cuda" and not excluded

    for item in filter(_needs_a_device, items):
        item.add_marker(pytest.mark.device)
    items[:] = filter(has_its_device, filter(applies, items))
    for item in items:
        if shared := _shared_by(item):
            item.add_marker(pytest.mark.xdist_group(shared))


def _needs_a_device(item):
    on_a_route = "ranks" in item.fixturenames and item.callspec.params["ranks"][0] in ROUTES
    return on_a_route or "device_env" in item.fixturenames or item.get_closest_marker("mock")


def _shared_by(item):
    """A name for the processes that a test shares with others. One worker runs all such tests."""
    if "ranks" in item.fixturenames:
        return "{}-{}".format(*item.callspec.params["ranks"])
    return "sanitizers" if "running" in item.fixturenames else None
