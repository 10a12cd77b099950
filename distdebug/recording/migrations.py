"""Upgrades the records of older formats as they are read, so that nothing else has to know about them."""

import re
from typing import Any

import msgspec

from distdebug.recording.events import ROOT_UNIT, Issuer, Role

_RENAMED = {
    "Commanded": "RecipeAdded",
    "Fed": "InputChecksum",
    "Fingerprints": "StepChecksums",
    "Seen": "StackSample",
    "Unfreed": "InterruptFailed",
    "Unreduced": "UnusedParameters",
    "Untrained": "StaleOptimizer",
    "Watched": "OptimizerParameters",
}
_CHANGED = re.compile(rf'\n{{"event": ?"(?:{"|".join(_RENAMED)}|Call|Failed|UsedGpus)".*'.encode())
"""It begins with a newline because a search for `^` is six times slower."""

# Format 1 gave each op's purpose as a phrase.
_PURPOSES = {
    "join(), standing in for a rank that has finished": (Issuer.JOIN, Role.SHADOW),
    "join() bookkeeping": (Issuer.JOIN, Role.NONE),
    "distributed checkpoint": (Issuer.CHECKPOINT, Role.NONE),
    "state dict": (Issuer.CHECKPOINT, Role.STATE_DICT),
    "gradient clipping": (Issuer.LIBRARY, Role.CLIPPING),
    "DDP setup": (Issuer.DDP, Role.SETUP),
    "DDP buffer broadcast": (Issuer.DDP, Role.BUFFERS),
    "DDP bucket rebuild": (Issuer.DDP, Role.BUCKETS),
    "DDP gradients": (Issuer.DDP, Role.GRADIENTS),
    "SyncBatchNorm": (Issuer.SYNC_BATCH_NORM, Role.NONE),
    "FSDP prefetch": (Issuer.FSDP, Role.PREFETCH),
    "FSDP order check": (Issuer.FSDP, Role.ORDER_CHECK),
    "FSDP all-gather ": (Issuer.FSDP, Role.PARAMETERS),
    "FSDP ": (Issuer.FSDP, Role.GRADIENTS),
    "FSDP": (Issuer.FSDP, Role.NONE),
    "DTensor.full_tensor": (Issuer.DTENSOR, Role.FULL_TENSOR),
    "DTensor": (Issuer.DTENSOR, Role.NONE),
    "pipeline stage": (Issuer.PIPELINE, Role.NONE),
}
_MODEL_PARTS = {"parameters": "parameter", "gradients": "gradient", "optimizer state": "optimizer"}


def upgrade(lines: bytes, format: int) -> bytes:
    """Rewrite whole lines of JSON in the current format. Most events have not changed, and are not decoded."""
    return _CHANGED.sub(_upgrade_line, b"\n" + lines)[1:] if format == 1 else lines


def lacks_summaries(format: int) -> bool:
    """Whether a format's writers never shortened their files, whatever the user wanted."""
    return format == 1


def _upgrade_line(line: re.Match[bytes]) -> bytes:
    try:
        return b"\n" + msgspec.json.encode(_from_format_1(msgspec.json.decode(line[0])))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError):
        return b"\n(damaged)"


def _from_format_1(event: dict[str, Any]) -> dict[str, Any]:
    event["event"] = _RENAMED.get(event["event"], event["event"])
    if event["event"] == "Call":
        _upgrade_call(event)
    for use in event.get("uses", ()):
        use["unpickled"] = _is_object_collective(use.get("origin"))
    error = event.get("error")
    while error:
        _upgrade_error(error)
        error = error.get("cause")
    return event


def _upgrade_call(call: dict[str, Any]) -> None:
    if purpose := call.pop("purpose", ""):
        known = next((facts for phrase, facts in _PURPOSES.items() if purpose.startswith(phrase)), None)
        call["issuer"], call["role"] = known or (Issuer.USER, Role.OBJECTS)
        call["via"] = "" if known else purpose
    if unit := call.get("unit"):
        call["unit"] = ROOT_UNIT if unit == "the root" else unit.removeprefix("layer ")


def _upgrade_error(error: dict[str, Any]) -> None:
    if "holders" in error:
        error["allocations"] = [{"nbytes": n, **_allocation(text)} for text, n in error.pop("holders").items()]
    odd = error.get("misplacement", {}).get("odd")
    if odd and odd["how"] == "loaded" and _is_object_collective(odd["origin"]):
        odd["how"] = "unpickled"


def _allocation(text: str) -> dict[str, Any]:
    if match := re.fullmatch(r"(.+) of `(.*)`", text):
        return {"kind": "model", "name": match[2], "role": _MODEL_PARTS.get(match[1], "buffer")}
    if match := re.fullmatch(r"`(.*)`(?: \((\d+) tensors(, with their graphs)?\))?", text):
        return {"kind": "variable", "name": match[1], "tensors": int(match[2] or 1), "graphs": bool(match[3])}
    return {"kind": "request" if text.startswith("asked") else "activations"}


def _is_object_collective(stack: list[list[Any]] | None) -> bool:
    return any(re.search(r"(gather|broadcast|scatter|recv)_object", frame[3]) for frame in (stack or [])[-1:])
