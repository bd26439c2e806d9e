"""`densecoll model`: what a collective sends on a cluster, by the real algorithms and no ranks."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from collectives import _settings
from collectives.bench.arguments import DTYPES
from collectives.bench.values import at_least, counts, names

COLLECTIVES = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "all_to_all"]
_WITH_BLOCKS = ["all_gather", "reduce_scatter", "all_to_all"]
_MOST_RANKS = 4096
_MOST_BYTES = 1 << 40


@dataclass(frozen=True)
class Sent:
    steps: int
    messages: int
    bytes: int

    @staticmethod
    def together(ranks: Sequence["Sent"]) -> "Sent":
        return Sent(
            max(sent.steps for sent in ranks),
            sum(sent.messages for sent in ranks),
            sum(sent.bytes for sent in ranks),
        )


@dataclass(frozen=True)
class Cost:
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
    return Cost(algorithms[0], *(Sent.together([Sent(*s) for s in level]) for level in levels))


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "model",
        help="count the steps, messages and bytes of collectives on a cluster of any size",
        description="Counts what the busiest host sends in a collective on contiguous tensors, as "
        "in `densecoll model all_reduce --hosts 2,128 -N 8`. It runs the algorithms without moving "
        "data, and follows DENSECOLL_WORKSPACE and DENSECOLL_REDUCE=exact. Lists are "
        "comma-separated.",
    )
    add, size = parser.add_argument, at_least(1, _settings.parse_size)
    add("targets", nargs="*", type=names(COLLECTIVES), help=f"{', '.join(COLLECTIVES)} (all)")
    add("--hosts", type=counts, default=[2], help="numbers of hosts (default: 2)")
    add("-N", "--ranks", type=counts, default=[8], help="ranks on each host (default: 8)")
    add("-b", "--bytes", type=size, default=64 << 20, help="of the larger side (default: 64M)")
    add("-d", "--datatype", type=names(DTYPES), default="float32", help=", ".join(DTYPES))
    return parser


def run(parsed: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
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
    for collective in [name for given in parsed.targets for name in given] or COLLECTIVES:
        for dtype in parsed.datatype:
            for hosts in parsed.hosts:
                for ranks in parsed.ranks:
                    print(_row(collective, dtype, hosts, ranks, parsed.bytes))
    return 0


def _row(collective: str, dtype_name: str, hosts: int, ranks: int, size: int) -> str:
    """On one host, the figures are those of shared memory."""
    dtype = getattr(torch, dtype_name)
    blocks = hosts * ranks if collective in _WITH_BLOCKS else 1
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
