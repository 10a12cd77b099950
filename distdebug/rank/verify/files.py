"""Keeps a run from overwriting the user's checkpoints, or leaving one that the next run would resume from."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import wrapt

from distdebug.probes.patches import Patches
from distdebug.rank.verify.blobs import digest
from distdebug.text.words import printable

_SAVERS = {"safetensors.torch": "save_file", "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict"}


class Checkpoints:
    def __init__(self, scratch: Path, started: float, overwritten: set[str], stop: Callable[[str], None]) -> None:
        self._scratch = scratch
        self._started = started
        self._overwritten = overwritten
        self._stop = stop
        self._pid = os.getpid()
        self.is_training = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch, "save", self._save)
        patches.wrap(torch, "load", self._load)
        for module, name in _SAVERS.items():
            wrapt.register_post_import_hook(partial(patches.wrap, name=name, wrapper=self._save_otherwise), module)
        sys.addaudithook(self._audit)

    def _save(self, original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, (str, os.PathLike))
        if self.is_training and os.getpid() == self._pid and (is_path or hasattr(f, "name")):
            self._stop(str(f if is_path else f.name))
        # Before training, a program may save a model on one rank to load it on the others.
        return original(obj, self._stand_in(f) if is_path and self._is_users(f) else f, *args, **kwargs)

    def _load(self, original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        is_replaced = isinstance(f, (str, os.PathLike)) and self._stand_in(f).exists()
        return original(self._stand_in(f) if is_replaced else f, *args, **kwargs)

    def _save_otherwise(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_training:
            self._stop("")
        return original(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & os.O_TRUNC) or event in ("os.remove", "shutil.rmtree"):
            path = args[0]
        elif event == "os.rename":
            path = args[0] if self._is_users(args[0]) else args[1]
        else:
            return
        if os.getpid() != self._pid or not self._is_users(path):
            return
        if event == "open" and os.path.isdir(path):  # tempfile passes its folder to `open`, with an opener
            return
        if self.is_training:
            self._stop(os.fsdecode(path))
        self._overwritten.add(printable(os.fsdecode(path)))

    def _is_users(self, path: Any) -> bool:
        if isinstance(path, int) or not os.path.exists(path) or "__pycache__" in os.fsdecode(path):
            return False
        status = os.stat(path)
        return status.st_size > 0 and status.st_mtime < self._started

    def _stand_in(self, path: Any) -> Path:
        return self._scratch / f"{digest(os.fsencode(os.path.abspath(path)))}.saved"
