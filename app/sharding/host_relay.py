"""The reduce-scatter of table-row-wise features within their host, so that one vector a bag leaves it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..distributed.process_group import ProcessGroup
from ..embedding.banks import Bank
from .plan import ShardingPlan


class HostRelay:
    """Adds up the partial sums of table-row-wise features within a host, before they cross the network.

    A client is a rank that receives pooled vectors. For each client, one shard of the host is chosen to add up the
    host's parts and pass them on. `parts` has a tensor for each client, [its samples, columns], with this shard's
    features side by side. If any table is relayed, `forward` and `backward` are collectives.
    """

    def __init__(
        self, plan: ShardingPlan, banks: Sequence[Bank], process_group: ProcessGroup, device: torch.device
    ) -> None:
        self._process_group, rank = process_group, process_group.rank
        self.tables = [place.sharding == "table_row_wise" and len(place.ranks) > 1 for place in plan.places]
        """Whether each table is relayed."""
        groups = {place.ranks for place, relayed in zip(plan.places, self.tables, strict=True) if relayed}
        self._group_of = {shard: group for group in groups for shard in group}
        self._group = self._group_of.get(rank, ())
        self._clients = {
            shard: [client for client in range(plan.ranks) if self.chosen(shard, client)] for shard in self._group
        }
        served = [(table, bank.layout.dim) for bank in banks for table in bank.tables if plan.holds(rank, table)]
        relayed = np.array([self.tables[table] for table, dim in served for _ in range(dim)], bool)
        self._relayed, self._direct = (torch.from_numpy(np.flatnonzero(x)).to(device) for x in (relayed, ~relayed))
        self.columns_for = [len(relayed if self.chosen(rank, to) else self._direct) for to in range(plan.ranks)]
        """How many columns this shard exchanges with each rank."""

    def chosen(self, shard: int, client: int) -> bool:
        """Return whether this shard is the one of its host that sends the relayed columns to this client."""
        group = self._group_of.get(shard, (shard,))
        return group[client % len(group)] == shard

    def forward(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return what this shard sends to each client. The host's totals are written into `parts` in place."""
        if not self._group_of:
            return parts
        own, sizes = self._clients.get(self._process_group.rank, []), list(map(len, parts))
        outgoing = {shard: self._relayed_columns(parts, clients) for shard, clients in self._clients.items()}
        received = self._swap(outgoing, dict.fromkeys(self._group, own), sizes, parts[0])
        if own:
            totals = torch.stack(list(received.values())).sum(dim=0)
            for client, total in zip(own, totals.split([sizes[client] for client in own]), strict=True):
                parts[client].index_copy_(1, self._relayed, total)
        chosen = (self.chosen(self._process_group.rank, client) for client in range(len(parts)))
        return [part if whole else part[:, self._direct] for part, whole in zip(parts, chosen, strict=True)]

    def backward(self, parts: Sequence[Tensor]) -> Tensor:
        """Share the clients' gradients within the host, and return this shard's: [all samples, columns]."""
        if not self._group_of:
            return torch.cat(list(parts))
        sizes = list(map(len, parts))
        message = self._relayed_columns(parts, self._clients.get(self._process_group.rank, []))
        received = self._swap(dict.fromkeys(self._group, message), self._clients, sizes, parts[0])
        whole = parts[0].new_empty(sum(sizes), len(self._relayed) + len(self._direct))
        targets = whole.split(sizes)
        for client, (target, part) in enumerate(zip(targets, parts, strict=True)):
            if self.chosen(self._process_group.rank, client):
                target.copy_(part)
            else:
                target.index_copy_(1, self._direct, part)
        for shard, clients in self._clients.items():
            for client, part in zip(clients, received[shard].split([sizes[client] for client in clients]), strict=True):
                targets[client].index_copy_(1, self._relayed, part)
        return whole

    def _relayed_columns(self, parts: Sequence[Tensor], clients: Sequence[int]) -> Tensor:
        return torch.cat([parts[client][:, self._relayed] for client in clients] or [parts[0].new_empty(0)])

    def _swap(
        self, outgoing: dict[int, Tensor], clients: dict[int, list[int]], sizes: Sequence[int], like: Tensor
    ) -> dict[int, Tensor]:
        """Run an all-to-all within the host. Each shard sends the relayed columns of its entry in `clients`."""
        ranks, columns = range(self._process_group.size), len(self._relayed)
        rows = [sum(sizes[client] for client in clients.get(shard, [])) for shard in ranks]
        messages = [outgoing.get(shard, like.new_empty(0)) for shard in ranks]
        received = self._process_group.all_to_all(messages, [count * columns for count in rows])
        return {shard: received[shard].view(rows[shard], columns) for shard in self._group}
