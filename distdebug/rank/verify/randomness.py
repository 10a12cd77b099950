"""Turns off what would make a correct job differ from one process: dropout, batch statistics and coarse rounding."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn import functional

from distdebug.probes.patches import Patches
from distdebug.rank.verify.blobs import digest, raw

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_SEED = 20_250_101
_LOSS_SCALE = 256.0


def rng_state() -> str:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    _, keys, position, *_ = numpy.random.get_state()
    return digest(b"".join(map(bytes, (*map(raw, states), keys)))) + f"{position}:{hash(random.getstate()[1])}"


def seed(rank: int) -> None:
    """Ranks of a program that sets no seed still differ from each other, and the reference starts as rank 0 did."""
    for function in (torch.manual_seed, numpy.random.seed, random.seed):
        function(_SEED + rank)


class Determinism:
    def __init__(self, turned_off: set[str]) -> None:
        self._turned_off = turned_off

    def install(self, patches: Patches) -> None:
        for name in _DROPOUTS:
            patches.wrap(functional, name, self._dropout)
        patches.wrap(torch, "dropout", self._dropout)
        patches.wrap(functional, "scaled_dot_product_attention", self._attention)
        patches.wrap(functional, "batch_norm", self._batch_norm)
        patches.wrap(torch.nn.RNNBase, "check_input", self._recurrent)
        patches.wrap(torch.nn.SyncBatchNorm, "forward", self._sync_batch_norm)
        patches.wrap(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", self._loss_scale)
        # Compiled code would keep its dropout.
        patches.wrap(torch, "compile", partial(self._noting, "torch.compile"))
        torch.compiler.set_stance("force_eager")
        torch.jit._state.disable()

    def before_forward(self) -> None:
        if torch.cuda.is_initialized() and torch.backends.cudnn.is_available():
            self._turned_off.add("TF32")
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def _noting(self, what: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._turned_off.add(what)
        return original(*args, **kwargs)

    def _note_dropout(self, probability: float) -> None:
        if probability:
            self._turned_off.add("dropout")

    def _dropout(self, _original: Any, input: Any, p: float = 0.5, *_args: Any, **_kwargs: Any) -> Any:
        self._note_dropout(p)
        return input

    def _attention(self, original: Callable[..., Any], *args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
        self._note_dropout(args[4] if len(args) > 4 else dropout_p)
        return original(*(0.0 if index == 4 else each for index, each in enumerate(args)), **kwargs)

    def _recurrent(self, original: Callable[..., Any], module: Any, *args: Any) -> Any:
        self._note_dropout(module.dropout)
        module.dropout = 0.0
        return original(module, *args)

    def _batch_norm(
        self,
        original: Callable[..., Any],
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if training:
            self._turned_off.add("BatchNorm's batch statistics")
        if running_mean is None:
            running_mean = (input if weight is None else weight).new_zeros(input.shape[1])
            running_var = running_mean + 1
        return original(input, running_mean, running_var, weight, bias, False, momentum, eps)

    def _sync_batch_norm(self, _original: Any, module: Any, input: Any) -> Any:
        return torch.nn.modules.batchnorm._BatchNorm.forward(module, input)

    def _loss_scale(self, original: Callable[..., Any], scaler: Any, *args: Any) -> Any:
        """GradScaler starts so high that it skips steps, and not the same ones for every size of batch."""
        if scaler._init_scale > _LOSS_SCALE:
            self._turned_off.add("GradScaler's high first scale")
            scaler._init_scale = _LOSS_SCALE
        return original(scaler, *args)
