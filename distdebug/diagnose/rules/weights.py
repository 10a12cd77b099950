"""Every rank makes the same mistake with the weights or their gradients, so that the ranks still agree."""

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import count, who

_ADDED_BY = {"module": "DDP", "_orig_mod": "torch.compile", "_checkpoint_wrapped_module": "activation checkpointing"}


@rule(
    "weights-not-loaded",
    "silent",
    Stage.OPTIMIZER,
    "`load_state_dict(strict=False)` matched no key, or skipped keys that differ only by a wrapper's prefix.",
    order=40,
)
def weights_not_loaded(job: Analysis) -> Explanation | None:
    loads = {rank.number: events[0] for rank in job.ranks if (events := rank.run.events(ev.SkippedLoad))}
    # One rank may load for all of them, and a pipeline's stage may be new.
    if not loads or (len(loads) < len(job.recording.run.ranks) and not any(it.alike for it in loads.values())):
        return None
    rank = min(loads, key=lambda number: not loads[number].alike)
    load = loads[rank]
    stack = job.ranks[rank].sites[load.site]
    where = "" if len(loads) == len(job.ranks) else f"on {who(loads)}, "
    what = f"skipped {count(load.alike, 'tensor')} of" if load.matched else "loaded nothing into"
    why, hint = _mismatch(load)
    return quoting(
        sorted(loads),
        f"{where}load_state_dict{at(stack)} {what} `{load.model}`.",
        f"{why} With strict=False that is no error, and the model keeps the weights that it had.",
        hint,
        reversed(ev.user_frames(stack)[-2:]),
    )


def _mismatch(load: ev.SkippedLoad) -> tuple[str, str]:
    check = "Then check the `missing_keys` that load_state_dict returns, or pass strict=True."
    if not load.keys:
        return "The state dict is empty.", f"look at the code that filters the checkpoint's keys. {check}"
    why = f"The checkpoint has `{load.given}` where the model has `{load.wanted}`."
    if not load.alike:
        why = f"The checkpoint's keys, such as `{load.given}`, are not the model's, such as `{load.wanted}`."
        return why, f"pass the part of the checkpoint that holds this model's weights, or rename its keys. {check}"
    given, wanted = load.given.split("."), load.wanted.split(".")
    while given and wanted and given[-1] == wanted[-1]:
        del given[-1], wanted[-1]
    why += "".join(
        f" `{part}.` comes from {by}." for part, by in _ADDED_BY.items() if (part in given) != (part in wanted)
    )
    old, new = ("".join(f"{part}." for part in parts) for parts in (given, wanted))
    key = (
        f'key.replace("{old}", "{new}", 1)'
        if old and new
        else f'key.removeprefix("{old}")'
        if old
        else f'"{new}" + key'
    )
    return why, f"rename the keys, as in `{{{key}: value for key, value in state.items()}}`. {check}"


@rule(
    "clipped-shard",
    "silent",
    Stage.OPTIMIZER,
    "`torch.nn.utils.clip_grad_norm_` was used on an FSDP1 model, of which it sees one shard.",
)
def clipped_shard(job: Analysis) -> Explanation | None:
    clips = {rank.number: event for rank in job.ranks if (event := rank.run.last(ev.ClippedShard))}
    if not clips:
        return None
    clip = clips[min(clips)]
    stack = job.ranks[min(clips)].sites[clip.site]
    return quoting(
        sorted(clips),
        f"torch.nn.utils.clip_grad_norm_{at(stack)} measures only each rank's own shard of `{clip.model}`.",
        f"FSDP splits the gradient into {clip.shards} shards. The norm of one is smaller than that of the whole, so "
        "the gradient is clipped too little, and by a different factor on each rank.",
        "call FSDP's own method on every rank, as in `model.clip_grad_norm_(max_norm)`. It adds up the shards' norms.",
        [innermost(stack)],
    )
