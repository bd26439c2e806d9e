"""Makes a group's gloo transport."""

from typing import Any

import torch.distributed as dist

from collectives._extension import _C
from collectives._members import Connected, Members, Unavailable


def connect(members: Members, settings: dict[str, Any]) -> Connected:
    """Collective over the group's members."""
    if not dist.is_gloo_available():
        raise Unavailable("this torch was built without gloo")
    try:
        gloo = dist.ProcessGroupGloo(
            members.store_for("gloo"), members.rank, members.size, members.timeout
        )
    except RuntimeError as error:
        raise members.error(
            f"gloo could not connect the ranks: {error}. GLOO_SOCKET_IFNAME chooses the network."
        ) from error
    transport = _C.gloo_transport(gloo, settings["workspace"])
    # A rank that left now could take its connections, or the store, from those still setting up.
    try:
        transport.synchronize(members.timeout)
    except RuntimeError as error:
        raise members.error(str(error)) from None
    return Connected(transport)
