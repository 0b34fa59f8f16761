"""Joins the ranks of a user's `torch.distributed` group in process groups of our own."""

import socket
import uuid

import torch
import torch.distributed as dist

from ..errors import InputError
from .process_group import World


def world_from_torch(group: dist.ProcessGroup | None, device: torch.device) -> World:
    """Return a new world of the group's ranks, by default all, or of this process alone. It is a collective.

    Our collectives never share the user's group, since they run on several threads, beside DDP's.
    """
    if not dist.is_initialized():
        return World()
    if dist.get_rank(group) < 0:
        raise InputError("This process is not a member of `process_group`. Make the tables only on its ranks.")
    group = group or dist.group.WORLD
    assert group is not None
    if group.size() == 1:
        return World()
    # torchrun's store outlives a restart of its workers, so the keys of each world get a prefix that is new.
    prefix = [f"embank/{uuid.uuid4().hex}"]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.broadcast_object_list(prefix, dist.get_global_rank(group, 0), group)
    store = dist.PrefixStore(prefix[0], group.get_group_store())
    return World(group.rank(), group.size(), store, address=None, host=socket.gethostname())
