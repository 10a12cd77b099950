"""An op failed because one of its tensors was on the wrong device. Each rule is one way for that to happen."""

from collections.abc import Callable

from distdebug.diagnose import describe
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Check, Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import columns, paragraphs, who

SEND_ON_CPU = "move tensors to the CPU before sending them inside objects, or send them with a tensor collective."
MAP_LOCATION = "pass map_location='cpu', or this rank's device, to torch.load."
_OWN_DEVICE = "torch.device('cuda', local_rank)"
_BARE_CUDA = "A bare 'cuda' or .cuda() means cuda:0 until the rank calls torch.cuda.set_device(local_rank)."
_ROLES = {
    "input": "the input",
    "parameter": "the parameter",
    "buffer": "the buffer",
    "attribute": "the attribute",
    "gradient": "the gradient of",
    "optimizer": "the optimizer's state for",
}


def _misplaced(id: str, help: str) -> Callable[[Check], Check]:
    return rule(id, "device", Stage.EXCEPTION, help, order=10)


def _odd(failure: Failure) -> ev.Operand | None:
    """Return the tensor that is out of place, if this is a device error."""
    return failure.error.misplacement.odd if failure.error.misplacement else None


def _name(operand: ev.Operand, otherwise: str = "a tensor") -> str:
    return f"{_ROLES.get(operand.role, '')} `{operand.name.partition(':')[0]}`".strip() if operand.name else otherwise


def _origin(operand: ev.Operand) -> tuple[str, str]:
    """Say how a tensor got to its device, and quote the line."""
    frame = describe.innermost(operand.origin or operand.assigned)
    if frame is None:
        return "origin unknown", ""
    how = "from the DataLoader" if operand.via == "DataLoader" else operand.how if operand.origin else "assigned"
    return f"{'computed from a tensor ' * operand.computed}{how} at {frame.place}", frame.code


def _explain(failure: Failure, why: str, hint: str, causes: tuple[ev.Frame, ...] = ()) -> Explanation:
    ranks, error, found = failure.ranks, failure.error, failure.error.misplacement
    assert found is not None
    odd, other = found.odd, found.other
    rows = [[_name(operand), operand.device, *_origin(operand)] for operand in (odd, other)]
    assigned = [frame for frame in odd.assigned if odd.origin and frame.place != describe.place(odd.origin)]
    inside = f" in `{found.module or found.model}`" if found.model else ""
    own = f"Rank {ranks[0]}'s own device is {found.expected}." if found.expected else ""
    likewise = f"It failed likewise on {who(ranks[1:])}." if ranks[1:] else ""
    return Explanation(
        ranks,
        f"on {who(ranks[:1])}{inside}, {_name(odd)} is on {odd.device}, "
        f"but {_name(other, 'another')} is on {other.device}.",
        paragraphs(
            columns(rows),
            " ".join(filter(None, (own, why, likewise))),
            describe.brief_exception(error),
            failure.victims,
        ),
        hint,
        locate(
            [(ranks, odd.origin or odd.assigned), (ranks, error.stack)], [(ranks, it) for it in (*causes, *assigned)]
        ),
    )


@_misplaced("device-mismatch", "A tensor arrived inside an object, on its sender's GPU.")
def unpickled_tensor(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.how == "unpickled":
        return _explain(failure, "A pickled tensor comes back on the device that it left.", SEND_ON_CPU)
    return None


@_misplaced("load-without-map-location", "`torch.load` restored tensors to another rank's GPU, and an op then failed.")
def loaded_tensor(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.how == "loaded" and odd.device != "cpu" and not odd.via:
        why = "torch.load puts each tensor back on the device that it was saved from."
        return _explain(failure, why, f"give torch.load this rank's device: map_location={_OWN_DEVICE}.")
    return None


@_misplaced("device-mismatch", "Or the `map_location` of `torch.load` named another rank's GPU.")
def mapped_tensor(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.via == "map_location" and odd.device != "cpu":
        why = f"The map_location of torch.load put it on {odd.device}."
        return _explain(failure, why, f"make that map_location {_OWN_DEVICE}. {_BARE_CUDA}")
    return None


@_misplaced("moved-after-wrapping", "The model was moved after DDP had wrapped it.")
def moved_after_wrapping(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.role == "parameter" and odd.wrapped_on not in ("", odd.device):
        why = f"The model was moved after DDP had wrapped it on {odd.wrapped_on}. Module.to() works in place."
        # A copy would end this error on a GPU too, but it would take memory on another rank's.
        instead = "a copy.deepcopy of it. Saving needs no move" if odd.device == "cpu" else "this rank's device"
        return _explain(failure, why, f"leave the model where it is, and give that code {instead}.")
    return None


@_misplaced("not-a-buffer", "`.to()` missed a tensor that is a plain attribute of the model.")
def not_a_buffer(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.role == "attribute":
        path, in_container, _ = odd.name.partition("[")
        attribute = path.rpartition(".")[2]
        why = "It is a plain attribute, and Module.to() moves only parameters and buffers."
        if in_container:
            hint = f"a list or dict cannot be a buffer, so give each tensor of `{attribute}` a name of its own with "
            return _explain(failure, why, hint + "self.register_buffer(name, tensor, persistent=False).")
        hint = f'where __init__ sets it, even to None, use self.register_buffer("{attribute}", ..., persistent=False). '
        return _explain(failure, why, hint + "If it gets its value after the model has moved, give it `device=` too.")
    return None


@_misplaced("unregistered-layer", "`.to()` missed a layer that is in a plain list, or outside the model.")
def unregistered_layer(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.role in ("unregistered", "stray"):
        where = "is in a plain list or dict" if odd.role == "unregistered" else "is not part of the model"
        why = f"Its layer {where}, so Module.to(), DDP and the optimizer all miss it."
        return _explain(failure, why, "create layers in __init__, and keep them in an nn.ModuleList or nn.ModuleDict.")
    return None


@_misplaced("model-on-wrong-device", "The model was never moved, or was moved to the wrong GPU.")
def model_on_wrong_device(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.role in ("parameter", "buffer"):
        if odd.how == "moved":
            return _explain(failure, "Module.to() works in place, so that move has lasted.", _move_it(odd))
        if odd.how == "loaded":
            why = "The model uses the loaded tensors themselves, which are on the CPU."
            return _explain(failure, why, f"move the model after loading it, or load with map_location={_OWN_DEVICE}.")
        why = "Nothing has moved it since it was made."
        hint = "move the module that holds it to this rank's device, after all its layers have been added. A loss "
        return _explain(failure, why, hint + "with weights, and a copy of the model, need a .to(device) of their own.")
    return None


@_misplaced("optimizer-on-wrong-device", "The model moved after its optimizer had made its state.")
def optimizer_on_wrong_device(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.role == "optimizer":
        why = "An optimizer's state stays where its parameters were when that state was made or loaded."
        return _explain(failure, why, "move the model first, and only then create the optimizer and load its state.")
    return None


@_misplaced("input-on-wrong-device", "An input is on the CPU, or on another rank's GPU.")
def input_on_wrong_device(failure: Failure) -> Explanation | None:
    if not (odd := _odd(failure)) or (odd.role != "input" and odd.via != "DataLoader"):
        return None
    rank = failure.first
    ddp_moves_inputs = rank.placed and any(layout.moves_inputs for layout in rank.placed.layouts)
    wrapped = describe.innermost(rank.sites[model.site]) if (model := rank.run.last(ev.Model)) else None
    if (
        wrapped
        and ddp_moves_inputs
        and odd.device != "cpu"
        and describe.innermost(odd.origin) in (None, *failure.error.stack)
    ):
        why = f"DDP moves the inputs to the `device_ids` that it was given at {wrapped.place}."
        return _explain(failure, why, "give DDP device_ids=[local_rank].", (wrapped,))
    why = "A DataLoader gives CPU tensors, and nothing has moved this one since." * (odd.via == "DataLoader")
    return _explain(failure, why, _move_it(odd))


@_misplaced("made-on-cpu", "A tensor was made without a device.")
def made_on_cpu(failure: Failure) -> Explanation | None:
    if (odd := _odd(failure)) and odd.device == "cpu" and odd.how == "made":
        hint = "move it with .to(device); or, if your code makes it, pass `device=x.device` or use x.new_zeros(...)."
        return _explain(failure, "A new tensor is on the CPU unless it is given a device.", hint)
    return None


@_misplaced("device-mismatch", "Or some other tensor is on the CPU, or on another rank's GPU.")
def device_mismatch(failure: Failure) -> Explanation | None:
    return _explain(failure, "", _move_it(odd)) if (odd := _odd(failure)) else None


def _move_it(odd: ev.Operand) -> str:
    if odd.device != "cpu":
        return f"put it on this rank's device, {_OWN_DEVICE}, not on a fixed one. {_BARE_CUDA}"
    if odd.how == "moved":
        return "move it back to this rank's device before this use, or give the code that needs the CPU a copy."
    if odd.name.isidentifier() and odd.role != "input":
        keep = f"move it before this line, with `{odd.name} = {odd.name}.to(device)`."
    else:
        keep = "move it with .to(device), and keep the result: Tensor.to() returns a copy."
    return f"{keep} If your code has such a line, that line did not run for this tensor."
