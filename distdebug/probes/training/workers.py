"""Compares the first batches of a DataLoader's workers, each of which has its own copy of an IterableDataset."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from distdebug.probes.base import Context, Probe
from distdebug.probes.tensors import plain
from distdebug.probes.training.inputs import checksum
from distdebug.probes.training.readings import Readings
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev

_ROUNDS = 2
"""How many batches of each of the first two workers are compared. They have to differ from round to round."""


class Workers(Probe):
    name = "workers"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._checksums = WeakIdMap[dict[int, object]]()
        """By dataset, then by the batch's place in its pass."""

    def on_run_start(self, run: int) -> None:
        self._checksums.clear()

    def on_worker_batch(self, iterator: Any, batch: Any) -> None:
        workers, dataset, position = iterator._num_workers, iterator._dataset, iterator._num_yielded - 1
        if position >= _ROUNDS * workers or position % workers > 1 or not isinstance(dataset, IterableDataset):
            return
        seen = self._checksums.setdefault(dataset, {})
        if len(seen) == 2 * _ROUNDS:
            return
        if position == 0:  # an earlier pass only had a look at the first batches
            seen.clear()
        leaves = list(_leaves(batch))
        tensors = [each for each in map(plain, leaves) if each is not None]
        others = repr([each for each in leaves if isinstance(each, (str, bytes, int, float))])
        if all(isinstance(each, (torch.Tensor, str, bytes, int, float)) for each in leaves):
            event = ev.RepeatedByWorkers(self.recorder.here(), type(dataset).__name__, workers)
            checksum(self.context.get(Readings), tensors, partial(self._compare, event, seen, position, hash(others)))

    def _compare(self, event: ev.RepeatedByWorkers, seen: dict[int, object], position: int, *sums: int) -> None:
        seen[position] = sums
        ordered = [seen[each] for each in sorted(seen)]
        if len(ordered) == 2 * _ROUNDS and ordered[::2] == ordered[1::2] and len(set(ordered)) == _ROUNDS:
            self.recorder.write(event)


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, (Mapping, list, tuple)):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    elif hasattr(batch, "tobytes"):  # NumPy's arrays
        yield batch.tobytes()
    elif batch is not None:
        yield batch
