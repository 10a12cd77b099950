"""A step's data: DataLoaders' batches and random draws. The job records them, and the reference replays them."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import dataloader

from distdebug.probes.frames import outwards
from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
from distdebug.rank.verify.blobs import Blobs, CannotCompareError, pickled
from distdebug.rank.verify.joining import concatenated, joined
from distdebug.rank.verify.randomness import rng_state
from distdebug.rank.verify.replay import Replay, distinct
from distdebug.recording.traces import LOADER, Trace

_DRAWS = ("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "bernoulli", "multinomial", "normal")
_DRAWS_IN_PLACE = ("normal_", "uniform_", "bernoulli_")
_MOST_SETUP_DRAWS = 64
"""A line that draws more often than this before training builds a dataset or a model."""


@dataclass(frozen=True)
class _KeepingSamples:
    """A `collate_fn` whose batch carries its samples, so that workers and random augmentation need no care."""

    collate: Callable[[Any], Any]
    is_batched: bool

    def __call__(self, samples: Any) -> tuple[bytes | str, Any]:
        before, kept = rng_state(), _kept(False, samples) if self.is_batched else ""
        batch = self.collate(samples)
        # A collate_fn that masks or mixes at random would not give the reference the same batch.
        return kept if self.is_batched and rng_state() == before else _kept(True, batch), batch


def _kept(is_collated: bool, data: Any) -> bytes | str:
    try:
        return pickled((is_collated, data))
    except Exception as error:
        return f"its samples cannot be pickled ({error})"


class _Batching:
    """A dataset and a batch size. These stay the same when a framework builds a loader again with its own sampler."""

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset  # kept, so that its id stays its own
        self._key = (id(loader.dataset), getattr(loader.batch_sampler, "batch_size", None))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Batching) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Feeds:
    """The job's side, which records."""

    def __init__(self, recorder: Recorder, blobs: Blobs, trace: Trace, give_up: Callable[[Exception], None]) -> None:
        self._recorder = recorder
        self._blobs = blobs
        self._trace = trace
        self._give_up = give_up
        self._seen: defaultdict[str, list[_Batching]] = defaultdict(list)
        self._made_at: dict[_Batching, str] = {}
        self._is_busy = False
        self._rng = ""
        self.is_training = False
        self.fetched = 0
        self.drew = False
        """Whether random numbers were drawn that the reference does not get from the job."""
        self.joined = False
        """Whether the reference has put together the ranks' different draws."""

    def install(self, patches: Patches) -> None:
        patches.wrap(dataloader.DataLoader, "__init__", self._new_loader)
        patches.wrap(dataloader.DataLoader, "__len__", self._length)
        patches.wrap(dataloader._BaseDataLoaderIter, "__init__", self._new_iterator)
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)
        for owner, names in ((torch, _DRAWS), (torch.Tensor, _DRAWS_IN_PLACE)):
            for name in names:
                patches.wrap(owner, name, partial(self._draw, name))

    def take_drew(self) -> bool:
        """Tell whether random numbers were drawn behind our back since this was last asked."""
        now = rng_state()
        drew, self.drew, self._rng = self.drew or self._rng not in ("", now), False, now
        return drew

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        self.drew, self._is_busy = self.take_drew(), True
        try:
            yield
        finally:
            self._rng, self._is_busy = rng_state(), False

    def _line(self) -> tuple[str, int]:
        """Return the user's innermost line, which is the same in the job and the reference, and the place in it."""
        frame = next(filter(self._recorder.files.is_users_frame, outwards(sys._getframe(1))), None)
        return (f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_lasti) if frame else ("", 0)

    def _key(self, loader: Any) -> str:
        seen, batching = self._seen[line := self._line()[0]], _Batching(loader)
        seen += [] if batching in seen else [batching]
        return f"{LOADER}{line}#{seen.index(batching)}"

    def _new_loader(self, original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._made_at.setdefault(_Batching(loader), self._key(loader))

    def _length(self, original: Callable[[Any], int], loader: Any) -> int:
        length = original(loader)
        if not self.is_training and self._recorder.files.is_users_frame(sys._getframe(2)):
            self._trace.asked_lengths.add(length)
        self._trace.lengths.setdefault(self._made_at.get(_Batching(loader), ""), length)
        return length

    def _new_iterator(self, original: Callable[..., None], iterator: Any, loader: Any) -> None:
        if self._is_busy or not self._recorder.in_rank:  # a loader inside another's dataset
            return original(iterator, loader)
        with self._fetching():
            original(iterator, loader)
        iterator._verified_as = self._key(loader)
        return self._prepare(iterator, loader)

    def _prepare(self, iterator: Any, loader: Any) -> None:
        iterator._collate_fn = _KeepingSamples(loader.collate_fn, loader._auto_collation)
        # Accelerate iterates another loader than the user's, which has only this rank's batches.
        with suppress(TypeError, KeyError, NotImplementedError):
            self._trace.lengths[self._made_at[_Batching(loader)]] = len(loader)

    def _next(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        if (key := getattr(iterator, "_verified_as", None)) is None:
            return original(iterator)
        self._trace.repeated.add(key)
        with self._fetching():
            self.drew &= self.is_training  # what was drawn before that built the model or the dataset
            return self._fetch(original, iterator, key)

    def _fetch(self, original: Callable[[Any], Any], iterator: Any, key: str) -> Any:
        fetches = self._trace.fetches.setdefault(key, [])
        fetches.append("")
        kept, batch = original(iterator)
        if isinstance(kept, str):
            self._give_up(CannotCompareError(f"a DataLoader's batch cannot be replayed, because {kept}"))
        fetches[-1] = self._blobs.put(kept)
        self.fetched += getattr(iterator._index_sampler, "batch_size", 1)
        return batch

    def _draw(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_setup = name in _DRAWS_IN_PLACE and not self.is_training
        is_jobs = self._recorder.active and threading.current_thread() is threading.main_thread()
        if is_setup or self._is_busy or not is_jobs:
            return original(*args, **kwargs)
        # An evaluation, perhaps on one rank only, may draw its batches on the same line as training does.
        key = f"{name} {self._line()} {torch.is_grad_enabled()}"
        if not self.is_training and len(self._trace.fetches.get(key, ())) >= _MOST_SETUP_DRAWS:
            self._trace.fetches[key].append("")
            return original(*args, **kwargs)
        if self.is_training and all(self._trace.fetches.get(key, ())):
            self._trace.repeated.add(key)
        with self._fetching():
            drawn = original(*args, **kwargs)
            if type(drawn) is torch.Tensor and not (drawn.is_meta or drawn.requires_grad):
                return self._drawn(key, drawn, can_grow=name not in _DRAWS_IN_PLACE)
        self.drew = True
        return drawn

    def _drawn(self, key: str, drawn: Any, *, can_grow: bool) -> Any:
        self._trace.fetches.setdefault(key, []).append(self._blobs.put(pickled(drawn)))
        return drawn


class ReplayedFeeds(Feeds):
    """The reference's side."""

    def __init__(self, replay: Replay, has_loader: bool, *args: Any) -> None:
        super().__init__(*args)
        self._replay = replay
        self._has_loader = has_loader

    def install(self, patches: Patches) -> None:
        super().install(patches)
        patches.replace(dataloader.DataLoader, "_get_iterator", _without_workers)

    def _length(self, original: Callable[[Any], int], loader: Any) -> int:
        return self._replay.length(self._made_at.get(_Batching(loader))) or original(loader)

    def _prepare(self, iterator: Any, loader: Any) -> None:
        pass

    def _fetch(self, original: Callable[[Any], Any], iterator: Any, key: str) -> Any:
        if not self._replay.has(key):
            self._trace.repeated.discard(key)
            return original(iterator)
        if not (fetches := [self._blobs.load(blob) for blob in distinct(self._replay.next(key))]):
            raise StopIteration
        self.fetched += getattr(iterator._index_sampler, "batch_size", 1)
        try:
            if any(is_collated for is_collated, _ in fetches):
                return concatenated([data if is_done else iterator._collate_fn(data) for is_done, data in fetches])
            return iterator._collate_fn([sample for _, samples in fetches for sample in samples])
        except Exception as error:
            return self._give_up(CannotCompareError(f"the ranks' batches cannot be made into one ({error})"))

    def _drawn(self, key: str, drawn: Any, *, can_grow: bool) -> Any:
        if not self._replay.has(key) or not (rows := self._replay.next(key)):
            self.drew = self.drew or self.is_training
            return drawn
        parts = [self._blobs.load(blob) for blob in distinct(rows)]
        if len(parts) == 1 and parts[0].shape == drawn.shape:
            return drawn.copy_(parts[0])
        self.joined = True
        whole = joined(parts, drawn.shape)
        if whole is None:  # ranks with one seed draw the same noise for different samples
            whole = joined([self._blobs.load(blob) for row in rows for blob in row], drawn.shape)
        if whole is not None:
            return drawn.copy_(whole)
        # With no DataLoader, a draw of the same size on any number of ranks is each rank's batch.
        if can_grow and not self._has_loader and drawn.dim() and all(part.shape == drawn.shape for part in parts):
            return torch.cat(parts).to(drawn.device)
        self.drew = True
        return drawn


def _without_workers(loader: Any) -> Any:
    vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
    return dataloader._SingleProcessDataLoaderIter(loader)
