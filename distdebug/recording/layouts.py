"""Which of a model's tensors are on the wrong device, leaving out layouts that are deliberate."""

from distdebug.recording.events import Entry, Layout


def problems(layout: Layout) -> dict[Entry, str]:
    """Each misplaced tensor, with what is wrong in a few words."""
    entries = [entry for entry in layout.entries if entry.device != "meta" and not _is_number(entry)]
    parameters = {entry.path: entry.device for entry in entries if entry.role == "parameter"}
    homes = set(parameters.values()) or {entry.device for entry in entries if entry.role == "buffer"}
    by_module = {path.rpartition(".")[0]: device for path, device in reversed(parameters.items())}
    inputs_arrive = any(entry.role == "input" and entry.device in homes for entry in entries)
    model = f"the model is on {' and '.join(sorted(homes))}"
    found = {}
    for entry in entries if homes and not layout.managed else ():
        is_on = f"is on {entry.device}"
        owner = parameters.get(entry.path.partition(":")[0])
        sibling = by_module.get(entry.path.rpartition(".")[0])
        if entry.role == "parameter" and layout.wrapped_on not in ("", entry.device):
            found[entry] = f"`{entry.path}` {is_on}, and DDP was built for {layout.wrapped_on}"
        elif entry.role in ("parameter", "buffer") and sibling not in (None, entry.device):
            found[entry] = f"`{entry.path}` {is_on}, and the rest of its module on {sibling}"
        elif entry.role in ("gradient", "optimizer") and owner not in (None, entry.device):
            what = "gradient" if entry.role == "gradient" else "optimizer's state"
            found[entry] = f"the {what} of `{entry.path.partition(':')[0]}` {is_on}, and the parameter on {owner}"
        elif entry.device in homes:
            continue
        elif entry.role == "attribute" and not _is_index(entry):
            found[entry] = f"`{entry.path}` {is_on} and {model}: it is not a buffer, so .to() does not move it"
        elif entry.role == "unregistered":
            found[entry] = f"`{entry.path}` {is_on} and {model}: .to() does not move layers in a plain list or dict"
        elif entry.role == "input" and not layout.moves_inputs and not (_is_index(entry) and inputs_arrive):
            found[entry] = f"the input `{entry.path}` {is_on} and {model}"
    return found


def _is_number(entry: Entry) -> bool:
    return entry.device == "cpu" and not entry.shape and entry.role != "parameter"


def _is_index(entry: Entry) -> bool:
    """A GPU tensor can be indexed with a CPU one, and sequence lengths belong there."""
    return entry.device == "cpu" and entry.dtype in ("int64", "int32", "bool")
