"""A rank's side of `job.shards`."""

from distdebug.probes.base import Context
from distdebug.probes.libraries.fsdp import FsdpProbe
from distdebug.probes.tensors import dtype_name
from distdebug.rank import shipping
from distdebug.rank.protocol import LocalShard

_LARGEST_COPY = 1 << 20
_PREVIEW = 4


def local_shards(context: Context, pattern: str) -> list[LocalShard]:
    """List the shards whose paths contain `pattern`. This reads only what the rank holds, and issues no collective."""
    found = []
    libraries = (probe for probe in context.probes if isinstance(probe, FsdpProbe))
    for unit, _, shard in (each for library in libraries for each in library.shards()):
        if pattern in shard.name:
            local = shard.local.detach()
            readable = not local.is_meta and local.untyped_storage().nbytes() > 0
            preview = local.flatten()[:_PREVIEW].cpu().tolist() if readable else []
            small = bool(pattern) and readable and local.numel() <= _LARGEST_COPY
            copy = shipping.wrap(local.to("cpu", copy=True)) if small else None
            shapes = shard.full_shape, tuple(local.shape)
            found.append(
                LocalShard(unit.model, shard.name, *shapes, dtype_name(local.dtype), shard.has_gradient, preview, copy)
            )
    return found
