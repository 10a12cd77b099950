"""Turns the scalars that the silent checks compute into numbers, without ever waiting for a GPU."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distdebug.probes.base import Context, Probe
from distdebug.probes.tensors import unobserved

Receiver = Callable[[list[Any]], None]


class Readings(Probe):
    name = "readings"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: deque[tuple[list[Any], list[Any], Receiver]] = deque()

    def ask(self, scalars: Sequence[Any], receive: Receiver) -> None:
        """Pass the numbers to `receive`: at once from the CPU, and from a GPU once it has got that far. None is 0."""
        devices = {scalar.device for scalar in scalars if scalar is not None and scalar.is_cuda}
        with unobserved():
            copies = [
                each.to("cpu", non_blocking=True) if each is not None and each.is_cuda else each for each in scalars
            ]
        self._waiting.append(([torch.cuda.current_stream(it).record_event() for it in devices], copies, receive))
        self._deliver()

    def on_run_start(self, run: int) -> None:
        self._waiting.clear()

    def on_run_end(self) -> None:
        self._deliver()

    def _deliver(self) -> None:
        while self._waiting and all(event.query() for event in self._waiting[0][0]):
            _, scalars, receive = self._waiting.popleft()
            with unobserved():
                numbers = [0 if scalar is None else scalar.item() for scalar in scalars]
            receive(numbers)
