"""What densecoll changes in torch, and which of torch's private names it needs."""

import ast
import copy
import importlib
import pkgutil
import sys
from pathlib import Path

import torch

from support import launch

MINOR = int(torch.__version__.split(".")[1])
# The private names that the package uses only with some builds of torch, and whether this is one.
USED_HERE = {
    "_ensure_backend_registered": MINOR >= 14,
    "_create_nccl_process_group": MINOR >= 14,
    "_set_pg_timeout": MINOR < 14,
    "_add_ephemeral_timeout_for_all_pgs": MINOR < 14,
    "additional_star_deps": MINOR < 15,
    "_cuda_hasPrimaryContext": torch.version.cuda is not None,
}
NOT_TORCHS = {"_add_ephemeral_timeout", "_attn_implementation", "_fields", "_handle", "_replace"}
# The first module cannot load the package. The folders keep their own names, which are checked too.
MAY_USE_THEM = (
    "_densecoll_autoload.py",
    "collectives/_torch.py",
    *(f"collectives/{folder}/" for folder in ("dtensor", "bench")),
)
# The package takes private attributes from these, or from their instances.
OWNERS = [
    "torch.distributed.tensor:DTensor",
    "torch.distributed:ProcessGroup",
    "torch.distributed:ProcessGroupGloo",
    "torch.distributed:ProcessGroupGloo._Options",
    "torch.distributed.fsdp:FSDPModule",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState",
    "torch.library:Library",
    "torch:ops.aten",
    "torch:ops.aten.add.Tensor",
]


def state_of_torch():
    """Each attribute of torch's modules and classes. A table comes with a copy of its entries."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "torch":
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            for owner in module, *classes:
                for attribute, value in vars(owner).items():
                    entries = copy.copy(value) if type(value) in (dict, list, set) else None
                    found[owner, attribute] = value, entries
    return found


def tell_what_registering_changes():
    import _densecoll_autoload

    modules, before = set(sys.modules), state_of_torch()
    _densecoll_autoload.register()
    after, changed = state_of_torch(), set()
    for owner, attribute in before.keys() | after.keys():
        old, new = (state.get((owner, attribute), (None, None)) for state in (before, after))
        if old[0] is not new[0] or old[1] != new[1]:
            changed.add("Backend" if owner is torch.distributed.Backend else attribute)
    print("changed", *sorted(changed), "and imported", *sorted(sys.modules.keys() - modules))


def test_importing_torch_changes_only_the_backends_and_the_rendezvous():
    """The job runs by hand what torch would run at the end of its import."""
    program = "import test_footprint; test_footprint.tell_what_registering_changes()"
    output = launch.run([sys.executable, "-c", program], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    expected = "changed Backend _rendezvous_handlers and imported"
    assert output.check().splitlines()[-1] == expected


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def dotted(node, aliases):
    """The full name of an expression such as `dist.Backend._plugins`, if it begins in torch."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value, aliases)) and f"{owner}.{node.attr}"
    return aliases.get(node.id) if isinstance(node, ast.Name) else None


def names_used_in(tree):
    """Yields torch's names in full, and the bare attribute where the owner is not known."""
    aliases = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {e.asname or e.name: f"{node.module}.{e.name}" for e in node.names}
        elif isinstance(node, ast.AnnAssign) and (full := dotted(node.value, aliases)):
            aliases[ast.unparse(node.target)] = full  # As in `c10d: Any = dist.distributed_c10d`.
    used = [*aliases.values()]
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in attributes:
        if full := dotted(node, aliases):
            used.append(full)
        elif is_private(node.attr) and node.attr not in own:
            yield node.attr
    for full in used:
        if full.startswith("torch.") and any(map(is_private, full.split("."))):
            yield full


def has(owner, name):
    """An attribute of a class's instances counts if its __init__ names it."""
    start = getattr(owner.__init__, "__code__", None)
    return hasattr(owner, name) or (start is not None and name in start.co_names)


def exists(name):
    if "." not in name:
        return any(has(pkgutil.resolve_name(owner), name) for owner in OWNERS)
    _, is_of_graph, rest = name.partition(".V.graph.")  # There is a graph only while compiling.
    if is_of_graph:
        return has(pkgutil.resolve_name("torch._inductor.graph.GraphLowering"), rest.split(".")[0])
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def private_names():
    """Each with its file. Names that the package holds in strings, as for getattr(), are missed."""
    top = Path(importlib.import_module("collectives").__file__).parents[1]
    files = [top / "_densecoll_autoload.py", *top.glob("collectives/**/*.py")]
    used = {(f.relative_to(top), n) for f in files for n in names_used_in(ast.parse(f.read_text()))}
    return sorted((str(file), name) for file, name in used if name not in NOT_TORCHS)


def test_torch_has_every_private_name_that_the_package_uses():
    used = private_names()
    assert ("collectives/_torch.py", "torch.distributed.distributed_c10d._get_split_source") in used
    lacking = [
        f"{file}: {name}"
        for file, name in used
        if USED_HERE.get(name.split(".")[-1], True) and not exists(name)
    ]
    assert not lacking, "\n".join([f"torch {torch.__version__} lacks these names:", *lacking])


def test_the_private_names_are_in_one_module():
    assert [used for used in private_names() if not used[0].startswith(MAY_USE_THEM)] == []
