"""The device's level of a cache, for a bank whose lookups the device makes."""

import numpy as np
import torch

from ..storage.layout import RowLayout
from .device_distinct import DeviceDistinct
from .device_slots import DeviceSlots
from .distinct import Distinct
from .lookup import Lookup, Screened
from .reference import TorchBackend
from .tier import Tier


class DeviceTier(Tier):
    """A tier in which the host does no work for the rows that the device's index has.

    A row enters that index only once it is dirty, or if it is frozen. So the host sees every row's first update in the
    cache, and `dirty` and the count of rows stay exact without a word from the device. `steps` on the host may lag.
    """

    slots: DeviceSlots

    def __init__(self, layout: RowLayout, backend: TorchBackend, capacity: int, frozen: bool) -> None:
        super().__init__(layout, backend, capacity)
        self.slots, self._frozen, self._streams = DeviceSlots(capacity, backend), frozen, backend.streams
        self._device_steps = torch.zeros(capacity, dtype=torch.int32, device=backend.device)

    def screen(self, rows: Distinct) -> Screened:
        return self.slots.screen(rows) if isinstance(rows, DeviceDistinct) else super().screen(rows)

    def has_room(self, rows: int) -> bool:
        return self.slots.has_room(rows)

    def unpin(self, lookup: Lookup) -> None:
        self.slots.enter(lookup.slots if self._frozen else lookup.slots[self.dirty[lookup.slots]])
        self.slots.unpin_on_device(lookup.device_slots)

    def mark_trained(self, lookup: Lookup, step: int) -> None:
        super().mark_trained(lookup, step)
        slots = lookup.trained_rows.device_slots
        self._streams.compute.run(lambda: self._device_steps.index_fill_(0, slots, step))

    def last_steps(self) -> np.ndarray:
        filled = self.slots.filled
        return self._streams.rows.read(lambda: self._device_steps[:filled], filled, np.int32)

    def copy(self, slots: np.ndarray) -> np.ndarray:
        if not len(slots):
            return super().copy(slots)
        chosen = self._streams.rows.upload(slots)
        steps = self._streams.rows.download(lambda: self._device_steps[chosen], np.empty(len(slots), np.int32))
        records = super().copy(slots)  # It waits for the stream.
        records["step"] = steps
        return records

    def fill(self, slots: np.ndarray, records: np.ndarray) -> None:
        super().fill(slots, records)
        if len(slots):
            chosen, steps = map(self._streams.rows.upload, (slots, records["step"].astype(np.int32)))
            self._streams.rows.run(lambda: self._device_steps.scatter_(0, chosen, steps))
