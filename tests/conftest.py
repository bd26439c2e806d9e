import subprocess

import pytest
from hypothesis import HealthCheck, settings

from support import launch
from support.pool import Pool

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="fail if an MPI is absent, and also test installing, which needs a package index",
    )


def _mpi(request, name):
    found = launch.installed().get(name)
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


@pytest.fixture(
    scope="session",
    params=[(name, size) for name in ("shm", "gloo", *launch.NAMES) for size in (1, 2, 3, 4)],
    ids=lambda param: "{}-{}".format(*param),
)
def ranks(request):
    """A pool of live ranks, over each transport at each size."""
    name, size = request.param
    with Pool(_mpi(request, name) if name in launch.NAMES else launch.Plain(name), size) as pool:
        yield pool


@pytest.fixture
def peers(ranks):
    """The same, where there are at least two."""
    return ranks


@pytest.fixture
def mpi_ranks(ranks):
    """The same, over the MPIs."""
    return ranks


@pytest.fixture
def shm_peers(ranks):
    """The same, over shared memory, where there are at least two."""
    return ranks


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        pytest.skip("making namespaces needs root")


_POOLS = {
    "peers": lambda name, size: size > 1,
    "mpi_ranks": lambda name, size: name in launch.NAMES,
    "shm_peers": lambda name, size: name == "shm" and size > 1,
}


def pytest_collection_modifyitems(items):
    def applies(item):
        wanted = (suits for fixture, suits in _POOLS.items() if fixture in item.fixturenames)
        return all(suits(*item.callspec.params["ranks"]) for suits in wanted)

    items[:] = filter(applies, items)
