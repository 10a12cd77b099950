"""Marks the tensors that come from outside the program, from a checkpoint or a DataLoader, with the line that asked."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import dataloader

from distdebug.probes import inventory, origins
from distdebug.probes.base import Observation, Probe
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.devices.placement import Placement
from distdebug.probes.inventory import Item
from distdebug.probes.pauses import Pauses

_MOST_LOADED = 100_000


class Arrivals(Probe):
    name = "loaded tensors"

    def install(self) -> None:
        self.observe(torch, "load", self._load)
        self.observe(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)

    def _load(self, *args: Any, **kwargs: Any) -> Observation:
        loaded, _ = yield None
        pauses = self.context.get(Pauses).wanted("placement")
        if not (pauses or torch.cuda.is_initialized()):
            return
        is_mapped = (args[1] if len(args) > 1 else kwargs.get("map_location")) is not None
        origin = origins.here("loaded", self.recorder.files)._replace(via="map_location" if is_mapped else "")
        items = list(_tensors_in(loaded))
        for item in items:
            origins.mark(origins.storage(item.tensor), origin)
            if item.tensor.is_cuda and not is_mapped:
                self.context.get(Gpus).loads.setdefault(item.tensor.device.index, origin)
        if pauses and items:
            self.context.get(Placement).pause_after_load(items)

    def _next_batch(self, _iterator: Any) -> Observation:
        batch, _ = yield None
        if torch.cuda.is_initialized():
            origin = origins.here("made", self.recorder.files)
            for tensor in inventory.tensors(batch, most=16):
                if tensor.is_cpu:  # one on a GPU was put there by the dataset, whose line says more
                    origins.mark(origins.storage(tensor), origin._replace(via="DataLoader"))


def _tensors_in(loaded: Any) -> Iterator[Item]:
    for path, found in inventory.leaves(loaded, "", (torch.Tensor, nn.Module), most=_MOST_LOADED):
        dotted = re.findall(r"[^\[\]'.]+", path)
        for item in inventory.of_model(found) if isinstance(found, nn.Module) else [Item("", "value", found)]:
            yield Item(".".join(filter(None, (*dotted, item.path))), "value", item.tensor)
