"""What every operation asks of a DTensor. Nothing here communicates."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from collectives._api._info import backend_of
from collectives.dtensor._shards import in_mesh_order


def checked(x: object, name: str) -> DTensor:
    """`x`, if it is a DTensor on a mesh of densecoll groups that has this rank."""
    if not isinstance(x, DTensor):
        raise TypeError(
            f"densecoll: {name} must be a DTensor, not {type(x).__name__}. DTensor.from_local and "
            "distribute_tensor make one."
        )
    mesh = x.device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"densecoll: {name} is on a mesh that this rank does not belong to.")
    for axis in range(0 if torch.compiler.is_compiling() else mesh.ndim):  # Not traceable.
        try:
            backend_of(mesh.get_group(axis), torch.device(mesh.device_type))
        except ValueError as error:
            found = str(error).removeprefix("densecoll: ")
            raise ValueError(
                f"densecoll: in dimension {axis} of the mesh of {name}, the {found}"
            ) from None
    return x


def runs_on_densecoll(mesh: DeviceMesh, device: torch.device) -> bool:
    """Whether the mesh has this rank, and densecoll's groups for tensors on that device."""
    if mesh.get_coordinate() is None:
        return False
    try:
        for axis in range(mesh.ndim):
            backend_of(mesh.get_group(axis), device)
    except ValueError:
        return False
    return True


def is_supported(x: object) -> bool:
    """Whether enable() may take a call on `x`."""
    return (
        type(x) is DTensor
        and x._local_tensor.device.type == x.device_mesh.device_type
        and runs_on_densecoll(x.device_mesh, x._local_tensor.device)
        and in_mesh_order(x._spec)
    )
