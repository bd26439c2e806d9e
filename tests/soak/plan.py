"""What a run does. Any group or case follows from the seed, the job's size and its own index."""

import math
import random
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from support import tensors
from support.tensors import Layout

ROUND = 250  # Operations for which the passing groups live, and between two looks at memory.
DEPTHS = [0, 0, 1, 2, 4, 8, 16, 16]
_STRETCH = 50  # Operations at one depth.

# By the kind that they are counted under. A form is a function in forms.py, then its variant.
KINDS = {
    "all_reduce": ["all_reduce"] * 6 + ["all_reduce_many", "all_reduce_many managed", "sparse"],
    "all_gather": [
        *["all_gather", "all_gather uneven", "all_gather_flat", "all_gather_flat stacked"],
        *["all_gather_flat", "all_gather_flat managed", "all_gather_many"],
    ],
    "reduce_scatter": [
        *["reduce_scatter", "reduce_scatter uneven", "reduce_scatter_flat"],
        *["reduce_scatter_flat", "reduce_scatter_flat stacked", "reduce_scatter_flat managed"],
    ],
    "all_to_all": ["all_to_all", "all_to_all uneven", "all_to_all_flat", "all_to_all_flat uneven"],
    "broadcast": ["broadcast"] * 3,
    "reduce": ["reduce"] * 3,
    "gather": ["gather", "gather uneven", *["gather_flat"] * hasattr(dist, "gather_single")],
    "scatter": ["scatter", "scatter uneven"],
    "barrier": ["barrier", "barrier monitored"],
    "send": ["send", "send", "send", "send any_source"],
    "batch": ["batch", "batch uneven", "batch uneven"],
}
_FORMS = [(kind, form) for kind, forms in KINDS.items() for form in forms]
_REDUCING = {"all_reduce", "reduce_scatter", "reduce"}
_ROOTED = {"broadcast", "reduce", "gather", "scatter"}
_WRITING_ON_ALL = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "scatter"}

_DTYPES = [
    *[torch.float32, torch.float16, torch.bfloat16] * 3,
    *[torch.float64, torch.float8_e5m2, torch.complex64, torch.bool],
    *[torch.int64, torch.int32, torch.int16, torch.uint8],
]
_EXTENTS = [1, 2, 3, 4, 5, 7, 16, 17, 33]
_LAYOUTS = (
    ["contiguous"] * 3 + ["channels_last"] * 2 + ["permuted", "stepped", "narrowed", "offset"]
)


@dataclass(frozen=True)
class Group:
    name: str
    members: tuple
    options: dict | None  # None for the default group.


@dataclass(frozen=True)
class Choice:
    """What one member chooses for itself."""

    source: Layout
    target: Layout
    in_place: bool = False
    reshaped: bool = False  # The same counts in other shapes.
    expanded: int = 0  # The dimension along which its inputs have stride 0, unless that is 0.


@dataclass(frozen=True)
class Case:
    """One operation. Ranks are those of its group."""

    seed: int  # Of the data.
    group: Group
    kind: str
    form: str
    dtype: torch.dtype
    op: str
    rows: tuple  # rows[sender][receiver] is the first extent of that pair's block.
    rest: tuple  # The other extents.
    tensors: int  # In a coalesced call.
    root: int  # Also the sender of a message.
    other: int  # The receiver of a message, and the member that commits the fault.
    tag: int
    choices: tuple
    fault: str | None = None

    @property
    def variant(self):
        return self.form.partition(" ")[2]

    @property
    def reduces(self):
        return self.kind in _REDUCING

    @property
    def callers(self):
        """By global rank."""
        members = self.group.members
        return (members[self.root], members[self.other]) if self.kind == "send" else members

    def as_called_by(self, rank):
        """The faults that are not here are bad arguments, which forms.py makes."""
        if rank != self.other:
            return self
        changes = {
            "count": {"rows": tuple(tuple(n + 1 for n in row) for row in self.rows)},
            "dtype": {"dtype": torch.int32},
            "operator": {"op": "MAX"},
            "root": {"root": (self.root + 1) % len(self.rows)},
            "operation": {"kind": "barrier", "form": "barrier"},
        }
        return replace(self, **changes.get(self.fault, {}))

    def __str__(self):
        fields = ["dtype", *["op"] * self.reduces, "rows", "rest", "tensors", "root", "other"]
        details = ", ".join(f"{name}={getattr(self, name)}" for name in [*fields, "tag", "fault"])
        choices = [f"member {rank}: {choice}" for rank, choice in enumerate(self.choices)]
        return "\n  ".join([f"{self.form} in {self.group}", details, *choices])


class Plan:
    def __init__(self, seed, size):
        self._seed, self._size = seed, size
        everyone = tuple(range(size))
        # What a group hoards it may free when it is destroyed, so most calls go to ones that last.
        self.lasting = [
            Group("default", everyone, None),
            Group("tiny", everyone[size > 2 :], {"workspace": "3K", "reduce": "exact"}),
            Group("small", everyone[: max(2, size - 1)], {"workspace": "256K", "shm_read": "on"}),
        ]
        self._passing = (None, [])

    def random(self, *purpose):
        return random.Random(repr((self._seed, self._size, *purpose)))

    def passing(self, round_):
        """The groups that are made for this round and destroyed at its end."""
        if self._passing[0] != round_:
            rng = self.random("groups", round_)
            self._passing = round_, [_group(rng, f"{round_}{x}", self._size) for x in "ab"]
        return self._passing[1]

    def depth(self, index, rank):
        """How many operations the rank may leave unfinished. At 0 its calls block."""
        rng = self.random("depth", index // _STRETCH)
        depths = rng.choices(DEPTHS, k=self._size)
        return depths[rank if rng.random() < 0.3 else 0]

    def case(self, index):
        rng = self.random("case", index)
        (group,) = rng.choices([*self.lasting, *self.passing(index // ROUND)], [8, 3, 3, 3, 3])
        return _case(rng, group, index)


def _group(rng, name, size):
    count = 1 if rng.random() < 0.05 else rng.randint(2, size)
    options = {
        "workspace": rng.choice(["1", "3K", "64K", "1M", "16M"]),
        "reduce": rng.choice(["auto", "exact"]),
        "agree": rng.choice(["auto", "auto", "always", "assume"]),
        "shm_read": rng.choice(["auto", "on", "off"]),
        "isa": rng.choice(["auto", "portable"]),
    }
    return Group(name, tuple(sorted(rng.sample(range(size), count))), options)


def _layout(rng, ndim):
    dims, ones, zeros = tuple(range(ndim)), (1,) * ndim, (0,) * ndim
    name = rng.choice(_LAYOUTS)
    if name == "contiguous":
        return Layout.dense(*dims)
    if name == "channels_last":
        return Layout.dense(0, *dims[2:], *dims[1:2])
    if name == "permuted":
        return Layout.dense(*rng.sample(dims, ndim))
    order = rng.choice([dims, tuple(rng.sample(dims, ndim))])
    stepped = rng.randrange(ndim)
    steps = tuple(rng.randint(2, 3) if d == stepped else 1 for d in dims)
    pads = tuple(rng.choices([0, 1, 3], k=ndim))
    return Layout(
        order,
        steps if name == "stepped" else ones,
        pads if name == "narrowed" else zeros,
        rng.randint(1, 5),
    )


def _choice(rng, ndim):
    expanded = rng.randrange(ndim) if rng.random() < 0.15 else 0
    source = _layout(rng, ndim)
    target = source if rng.random() < 0.5 else _layout(rng, ndim)
    return Choice(source, target, rng.random() < 0.2, not expanded and rng.random() < 0.1, expanded)


def _shape(rng, count):
    """Of about that many elements."""
    shape = []
    for _ in range(rng.choice([0, 1, 2, 3, 3, 3, 4])):
        shape.append(rng.choice([n for n in _EXTENTS if n * math.prod(shape) <= count]))
    shape.insert(rng.randint(0, len(shape)), -(-count // math.prod(shape)))
    return shape


def _block_bytes(rng, workspace):
    """Mostly what travels with the agreement, and at most a few hundred chunks."""
    most = {"1": 2 << 10, "3K": 8 << 10}.get(workspace, math.inf)
    ranges = [(1, 256), (256, 8 << 10), (8 << 10, 48 << 10), (128 << 10, 320 << 10)]
    ((low, high),) = rng.choices([*ranges, (1 << 20, 5 << 19)], [450, 440, 85, 24, 1])
    return min(rng.randint(low, high), rng.randint(1, most) if low >= most else most)


def _fault(rng, kind):
    faults = ["count", "dtype"]
    faults += ["operation"] * (kind != "send")
    faults += ["operator", "meaningless"] * (kind in _REDUCING)
    faults += ["root"] * (kind in _ROOTED)
    faults += ["overlap"] * (kind in _WRITING_ON_ALL)
    return rng.choice(faults)


def _case(rng, group, index):
    size, options = len(group.members), group.options or {}
    assumes = options.get("agree") == "assume"
    kind, form = rng.choice([entry for entry in _FORMS if size > 1 or entry[0] != "send"])
    may_fail = size > 1 and not assumes and kind not in ("barrier", "batch") and form != "sparse"
    fault = _fault(rng, kind) if may_fail and rng.random() < 0.03 else None

    block_bytes = _block_bytes(rng, options.get("workspace"))
    dtype, op = rng.choice(_DTYPES), "SUM"
    if fault or form == "sparse":
        dtype = rng.choice(_DTYPES[:3])
    elif kind in _REDUCING:
        ops = ["SUM", *tensors.ops_for(dtype)]
        if kind == "all_reduce" and dtype.is_complex:
            ops.remove("PRODUCT")  # torch refuses it.
        if block_bytes > 8 << 10 and dtype in tensors.INTEGERS:
            ops.remove("AVG")  # Its reference takes a microsecond an element.
        op = rng.choice(ops)

    coalesced = ("many" in form or "managed" in form) and block_bytes < 1 << 20
    first, *rest = _shape(rng, -(-block_bytes // dtype.itemsize))
    if fault:
        first = max(first, 2)  # So that every fault makes a difference.
    elif rng.random() < 0.02 and form != "sparse":
        first = 0
    rows = [[first] * size] * size
    if "uneven" in form and not fault:
        rows = [[rng.randint(0, first + 1) for _ in range(size)] for _ in range(size)]

    ndim, luck = 1 + len(rest), rng.random()
    if block_bytes >= 128 << 10 and luck < 0.5:  # For the paths that stage nothing.
        choices = [Choice(*[Layout.dense(*range(ndim))] * 2, rng.random() < 0.2)] * size
    elif assumes:
        choices = [Choice(*[_layout(rng, ndim)] * 2, rng.random() < 0.2)] * size
    elif luck > 0.7:
        choices = [_choice(rng, ndim)] * size
    else:
        choices = [_choice(rng, ndim) for _ in range(size)]

    root = rng.randrange(size)
    return Case(
        seed=rng.getrandbits(24),
        group=group,
        kind=kind,
        form=form,
        dtype=dtype,
        op=op,
        rows=tuple(map(tuple, rows)),
        rest=tuple(rest),
        tensors=rng.randint(1, 4) if coalesced else 1,
        root=root,
        other=rng.choice([r for r in range(size) if kind != "send" or r != root]),
        # A receive from any source could take another case's message, if they shared a tag.
        tag=2 + index if "any_source" in form else rng.randrange(2),
        choices=tuple(choices),
        fault=fault,
    )
