"""`densecoll model`: what a collective sends on a cluster, by the real algorithms and no ranks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from collectives import _settings
from collectives._harness import operations
from collectives._harness.flags import Parser, at_least, names, numbers
from collectives.bench.arguments import DTYPES

COLLECTIVES = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "all_to_all"]
_MOST_RANKS = 4096
_MOST_BYTES = 1 << 40


class Sent(NamedTuple):
    steps: int
    messages: int
    bytes: int


class Cost(NamedTuple):
    algorithm: str
    agreement: Sent
    between_hosts: Sent
    within_host: Sent


def cost_on_host(
    collective: str,
    dtype: torch.dtype,
    count: int,
    hosts: Sequence[Sequence[int]],
    host: int,
    *,
    root: int = 0,
    options: _settings.Options | None = None,
) -> Cost:
    """What the ranks of one host send. `count` is that of the tensor, or of each rank's block."""
    from collectives._extension import _C

    settings, topology = _settings.resolve(options), _C.Topology(hosts)
    operation, like = getattr(_C.Operation, collective), torch.empty(0, dtype=dtype)
    reducing = getattr(_C.Reducing, settings["reduce"])
    algorithms, *levels = zip(
        *(
            _C.cost_of(operation, like, count, reducing, root, topology, settings["workspace"], r)
            for r in hosts[host]
        ),
        strict=True,
    )
    by_field = (zip(*level, strict=True) for level in levels)
    return Cost(algorithms[0], *(Sent(max(s), sum(m), sum(b)) for s, m, b in by_field))


def main(words: Sequence[str]) -> int:
    parser = Parser(
        prog="densecoll model",
        description="Counts what the busiest host sends in a collective on contiguous tensors, as "
        "in `densecoll model all_reduce --hosts 2,128 -N 8`. It runs the algorithms without moving "
        "data, and follows DENSECOLL_WORKSPACE and DENSECOLL_REDUCE=exact. Lists are "
        "comma-separated.",
    )
    add, size = parser.add_argument, at_least(1, _settings.parse_size)
    add("targets", nargs="*", type=names(COLLECTIVES), help=f"{', '.join(COLLECTIVES)} (all)")
    add("--hosts", type=numbers(1), default=[2], help="numbers of hosts (default: 2)")
    add("-N", "--ranks", type=numbers(1), default=[8], help="ranks on each host (default: 8)")
    add("-b", "--bytes", type=size, default=64 << 20, help="of the larger side (default: 64M)")
    add("-d", "--datatype", type=names(DTYPES), default="float32", help=", ".join(DTYPES))
    parsed = parser.parse_intermixed_args(words)
    if max(parsed.hosts) * max(parsed.ranks) > _MOST_RANKS:
        parser.error(f"--hosts times --ranks must be at most {_MOST_RANKS}")
    if parsed.bytes > _MOST_BYTES:
        parser.error("--bytes must be at most 1024G")
    if _settings.resolve()["reduce"] == "native":
        parser.error("DENSECOLL_REDUCE=native leaves sums to MPI, which is not modelled")
    print(
        "| Collective | Type | Hosts x ranks | Algorithm | Steps | Messages x mean size "
        "| Sent / tensor | Agreement, in steps |\n|---|---|--:|---|--:|--:|--:|--:|"
    )
    targets = [name for given in parsed.targets for name in given] or COLLECTIVES
    for choice in itertools.product(targets, parsed.datatype, parsed.hosts, parsed.ranks):
        print(_row(parsed.bytes, *choice))
    return 0


def _row(size: int, collective: str, dtype_name: str, hosts: int, ranks: int) -> str:
    """On one host, the figures are those of shared memory."""
    dtype = getattr(torch, dtype_name)
    blocks = hosts * ranks if operations.COLLECTIVES[collective].flat else 1
    count = max(size // dtype.itemsize // blocks, 1)
    layout = [range(host * ranks, (host + 1) * ranks) for host in range(hosts)]
    # The busiest host is the root's, or else any other.
    cost = max(
        (cost_on_host(collective, dtype, count, layout, host) for host in range(min(hosts, 2))),
        key=lambda cost: cost.between_hosts.bytes,
    )
    sent = cost.between_hosts if hosts > 1 else cost.within_host
    cells = [
        collective,
        dtype_name,
        f"{hosts} x {ranks}",
        cost.algorithm,
        f"{sent.steps:,}",
        f"{sent.messages:,} x {_in_words(sent.bytes / sent.messages)}" if sent.messages else "0",
        f"{sent.bytes / (count * blocks * dtype.itemsize):.2f}",
        f"{_in_words(cost.agreement.bytes)} in {cost.agreement.steps}" if hosts > 1 else "",
    ]
    return f"| {' | '.join(cells)} |"


def _in_words(size: float) -> str:
    return f"{size / 1024:,.0f} KiB" if size >= 10_000 else f"{size:,.0f} B"
