"""Which of a model's tensors are on the wrong device, leaving out layouts that are deliberate."""

from msgspec.structs import replace

from distdebug.recording.events import Entry, Layout

_WEIGHTS = ("parameter", "buffer", "value")


def problems(layout: Layout) -> dict[Entry, str]:
    """Return each misplaced tensor, with what is wrong in a few words. The tensors of one module share theirs."""
    found = {} if layout.managed else _away_from_home(layout) | _apart_from_the_model(layout)
    for entry in layout.blamed:
        owner = f"{layout.name}." if layout.name and entry.role != "input" else ""
        name = f"`{owner}{entry.path}`" if entry.path else "a tensor"
        found.setdefault(
            entry, f"{name} is on {entry.device}, and the op that failed had another tensor on {layout.met}"
        )
    return {entry: found[entry] for entry in layout.entries if entry in found}


def weights(layout: Layout) -> list[Entry]:
    """Return the tensors that say where a model is."""
    placed = (entry for entry in layout.entries if entry.device != "meta" and not _is_number(entry))
    return [it for it in placed if it.role == "parameter" or (it.role in _WEIGHTS and not _is_index(it))]


def with_operands(layouts: tuple[Layout, ...], odd: Entry, other: Entry) -> tuple[Layout, ...]:
    """Mark the misplaced tensor of a device error. Operands that no model has go in a last layout, with no name."""

    def matches(layout: Layout, operand: Entry) -> tuple[Entry, ...]:
        alike = (it for it in layout.entries if (it.role, it.device) == (operand.role, operand.device))
        return tuple(it for it in alike if operand.path in (it.path, f"{layout.name}.{it.path}"))

    unlisted = [each for each in (odd, other) if not any(matches(layout, each) for layout in layouts)]
    if loose := tuple(each for each in unlisted if each.path or each is odd):
        layouts += (Layout("", loose),)
    return tuple(replace(it, blamed=found, met=other.device) if (found := matches(it, odd)) else it for it in layouts)


def _away_from_home(layout: Layout) -> dict[Entry, str]:
    """Blame the largest modules whose weights are all on some other device than the model's home."""
    if not layout.home:
        return {}
    devices: dict[str, set[str]] = {}
    for entry in weights(layout):
        for path in _paths_to(entry):
            devices.setdefault(path, set()).add(entry.device)
    inputs = (entry for entry in layout.entries if entry.role == "input" and entry.device == layout.home)
    arrived = next(inputs, None)
    where = "with the rest of the model" if layout.home in devices.get("", ()) else "this rank's own device"
    found = {}
    for entry in layout.entries:
        if entry.role != "input" and entry.device != layout.home and not (_is_number(entry) and entry.role != "value"):
            module = next((path for path in _paths_to(entry) if devices.get(path) == {entry.device}), None)
            if module == "" and entry.device == "cpu" and arrived:
                model = f"`{layout.name}`" if layout.name else "the model"
                found[entry] = f"the input `{arrived.path}` is on {layout.home} and {model} is on cpu: move {model}"
            elif module is not None:
                name = ".".join(filter(None, (layout.name, module)))
                found[entry] = f"`{name}` is on {entry.device} and belongs on {layout.home}, {where}"
    return found


def _paths_to(entry: Entry) -> list[str]:
    """Return the paths of the modules around a tensor, outermost first, and then its own."""
    steps = entry.path.partition(":")[0].split(".")
    return [".".join(steps[:depth]) for depth in range(len(steps) + 1)]


def _apart_from_the_model(layout: Layout) -> dict[Entry, str]:
    entries = [entry for entry in layout.entries if entry.device != "meta" and not _is_number(entry)]
    parameters = {entry.path: entry.device for entry in entries if entry.role == "parameter"}
    places = set(parameters.values()) or {entry.device for entry in entries if entry.role == "buffer"}
    homes = {layout.home} if layout.home else places
    by_module = {} if layout.home else {path.rpartition(".")[0]: on for path, on in reversed(parameters.items())}
    inputs_arrive = any(entry.role == "input" and entry.device in homes for entry in entries)
    inputs_are_moved = layout.moves_inputs or layout.ran
    model = f"the model {'is' if homes == places else 'belongs'} on {' and '.join(sorted(homes))}"
    found = {}
    for entry in entries if homes else ():
        is_on = f"is on {entry.device}"
        owner = parameters.get(entry.path.partition(":")[0])
        sibling = by_module.get(entry.path.rpartition(".")[0])
        if entry.role == "parameter" and layout.wrapped_on not in ("", entry.device):
            found[entry] = f"`{entry.path}` {is_on}, and DDP was built for {layout.wrapped_on}"
        elif entry.role in ("parameter", "buffer") and sibling not in (None, entry.device):
            found[entry] = f"`{entry.path}` {is_on}, and the rest of its module on {sibling}"
        elif entry.device == layout.home:
            continue
        elif entry.role in ("gradient", "optimizer") and owner not in (None, entry.device):
            what = "gradient" if entry.role == "gradient" else "optimizer's state"
            found[entry] = f"the {what} of `{entry.path.partition(':')[0]}` {is_on}, and the parameter on {owner}"
        elif entry.device in homes or (entry.role != "input" and {entry.device} == places):
            continue
        elif entry.role == "attribute" and not _is_index(entry):
            found[entry] = f"`{entry.path}` {is_on} and {model}: it is not a buffer, so .to() does not move it"
        elif entry.role == "unregistered":
            found[entry] = f"`{entry.path}` {is_on} and {model}: .to() does not move layers in a plain list or dict"
        elif entry.role == "input" and not inputs_are_moved and not (_is_index(entry) and inputs_arrive):
            found[entry] = f"the input `{entry.path}` {is_on} and {model}"
    return found


def _is_number(entry: Entry) -> bool:
    return entry.device == "cpu" and not entry.shape and entry.role != "parameter"


def _is_index(entry: Entry) -> bool:
    """A GPU tensor can be indexed with a CPU one, and sequence lengths belong there."""
    return entry.device == "cpu" and entry.dtype in ("int64", "int32", "bool")
