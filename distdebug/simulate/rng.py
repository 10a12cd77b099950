"""CUDA's random numbers.

A plain tensor draws from the CPU's generator, so that its values are those of a plain CPU run. CUDA's own state, a seed
and an offset, is kept for DTensor, which needs replicas to draw the same numbers and shards to draw different ones.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from struct import Struct
from typing import Any

import torch
from torch.distributed.tensor import _dispatch, _random

from distdebug.probes.patches import Patches
from distdebug.simulate.cuda_api import provide
from distdebug.simulate.gpus import CPU, GPUS, device_of

_STATE = Struct("Qq")


class _Philox:
    """The state of one GPU's default generator."""

    def __init__(self) -> None:
        self.seed()

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def manual_seed(self, seed: int) -> "_Philox":
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset

    def get_state(self) -> Any:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Any) -> None:
        _check_state(state)
        self._seed, self._offset = _STATE.unpack_from(bytes(state.tolist()))


def install(patches: Patches) -> None:
    generators = tuple(_Philox() for _ in range(GPUS.total))
    patches.replace(torch.cuda, "default_generators", generators)
    functions = {
        "manual_seed": lambda seed: _default().manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
        "seed": lambda: _default().seed(),
        "seed_all": lambda: [generator.seed() for generator in generators],
        "initial_seed": lambda: _default().initial_seed(),
        "get_rng_state": lambda device=None: _default(device).get_state(),
        "set_rng_state": lambda new_state, device=None: _default(device).set_state(new_state),
    }
    provide(patches, functions)
    patches.wrap(torch, "set_rng_state", _set_cpu_state)
    patches.replace(torch, "Generator", Generator)
    patches.replace(_dispatch, "run_dtensor_rng_op", _run_on_shard)
    patches.replace(_random.OffsetBasedRNGTracker, "_distribute_region", _distribute_region)


def _default(device: Any = None) -> Any:
    return torch.cuda.default_generators[GPUS.index(device)]


def _check_state(state: Any) -> None:
    if device_of(state) != CPU:
        raise TypeError("RNG state must be a torch.ByteTensor")


def _set_cpu_state(original: Callable[[Any], None], new_state: Any) -> None:
    _check_state(new_state)
    original(new_state)


@contextmanager
def _shard_numbers(start: int, end: int, generator: Any = None) -> Iterator[None]:
    """Seed the CPU's generator, for the moment, by a shard's offset within its DTensor."""
    if generator is None:
        philox = _default()
        key = philox.initial_seed(), philox.get_offset() + start
        philox.set_offset(philox.get_offset() + end)
    else:
        with torch._C.DisableTorchFunction():
            key = int(torch.randint(2**62, (), generator=generator)), start
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash(key))
        yield


def _run_on_shard(start: int, end: int, op: Any, *args: Any, **kwargs: Any) -> Any:
    with _shard_numbers(start, end):
        return op(*args, **kwargs)


def _distribute_region(tracker: Any, spec: Any, generator: Any = None) -> Any:
    start, end = tracker._compute_rng_offsets(spec)
    return _shard_numbers(start, end, generator)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A CPU generator that says it is on a GPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        index = GPUS.parse(device)
        if index is None or index == CPU:
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    @property
    def device(self) -> Any:
        return self._device
