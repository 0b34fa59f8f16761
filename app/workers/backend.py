"""Ray Train's back end. Its controller imports this module, which therefore imports no other of ours."""

from dataclasses import dataclass

from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class OwnProcessGroups(TorchConfig):
    """Ranks make their own process groups, one for each thread, so Ray Train's default one is left out."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend
