"""Where CUDA puts the result of each expression, or how it refuses. Runs on simulated GPUs and on real ones.

The expectations come from CUDA's documented behaviour. See docs/limits.md for where they have been checked.
"""

import copy
import io
import pickle
import threading

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

MIXED = r"RuntimeError: .*(same device|should be the same|indices should be)"
GPU0, GPU1 = "cuda:0", "cuda:1"

ONE_GPU = {
    "ones(0) + ones('cpu')": MIXED,
    "ones(0) @ ones('cpu')": MIXED,
    "ones(0).sum() + ones('cpu')": MIXED,
    "ones(0) * torch.tensor(2.0)": GPU0,
    "torch.tensor(2.0) * ones(0)": GPU0,
    "torch.tensor(2.0).add_(ones(0).sum())": MIXED,
    "torch.stack([ones(0).sum(), torch.tensor(1.0)])": MIXED,
    "torch.where(ones(0) > 0, 1.0, 0.0)": GPU0,
    "ones(0)[index('cpu')]": GPU0,
    "ones(0)[[0, 1]]": GPU0,
    "ones(0)[ones('cpu') > 0]": GPU0,
    "ones('cpu')[index(0)]": MIXED,
    "ones('cpu')[index(0)[0]]": "cpu",
    "ones(0).index_select(0, index('cpu'))": MIXED,
    "F.embedding(index('cpu'), ones(0))": MIXED,
    "F.cross_entropy(ones(0)[:2], index('cpu'))": MIXED,
    "ones('cpu').copy_(ones(0))": "cpu",
    "assign(ones(0), 0, torch.ones(3))": GPU0,
    "assign(ones('cpu'), 0, ones(0)[0])": "cpu",
    "assign(ones(0), index(0), 2.0)": GPU0,
    "assign(ones(0), index(0), torch.ones(2, 3))": MIXED,
    "ones(0).numpy()": "TypeError: can't convert cuda:0",
    "np.asarray(ones(0))": "TypeError: can't convert cuda:0",
    "ones(0).cpu().numpy().shape": r"\(3, 3\)",
    "ones(0).sum().item()": "9.0",
    "ones(0).flatten()[1:].data.half()": GPU0,
    "ones(0).unflatten(0, (1, 3))": GPU0,
    "ones(0).new_zeros(2)": GPU0,
    "ones(0).new_tensor([1])": GPU0,
    "torch.zeros_like(ones(0))": GPU0,
    "torch.zeros_like(ones(0), device='cpu')": "cpu",
    "ones('cpu').to(ones(0))": GPU0,
    "ones('cpu').type_as(ones(0))": GPU0,
    "ones(0).type(torch.FloatTensor)": "cpu",
    "ones(0).type()": "torch.cuda.FloatTensor",
    "torch.cuda.LongTensor([1])": GPU0,
    "torch.as_tensor(np.ones(2), device=0)": GPU0,
    "torch.tensor([1.0], device=0, requires_grad=True).is_leaf": "True",
    "ones('meta').to(torch.half)": "meta",
    "nn.Linear(2, 2, device='meta').to_empty(device=0).weight": GPU0,
    "ones(99)": "(RuntimeError|AcceleratorError): .*(invalid device|out of range)",
    "repr(ones(0))[-16:]": r"device='cuda:0'\)",
    "copy.deepcopy(nn.Linear(2, 2).cuda()).weight": GPU0,
    "pickle.loads(pickle.dumps(ones(0)))": GPU0,
    "reloaded(ones(0))": GPU0,
    "reloaded(ones(0), map_location='cpu')": "cpu",
    "reloaded(ones(0), map_location=lambda storage, _: storage)": "cpu",
    "gradient('cpu', lambda x: x.cuda())": "cpu",
    "gradient(0, lambda x: x.cpu())": GPU0,
    "gradient(0, lambda x: x[index(0)].unfold(1, 2, 1))": GPU0,
    "gradient(0, lambda x: checkpoint(lambda y: y * ones(y.device), x, use_reentrant=True))": GPU0,
    "gradient(0, lambda x: checkpoint(lambda y: (y * ones(y.device)).exp(), x, use_reentrant=False))": GPU0,
    "nn.LSTM(3, 3).cuda()(ones(0))[0]": GPU0,
    "nn.LSTM(3, 3).cuda()(nn.utils.rnn.pack_padded_sequence(ones(0)[:, None], [2]))[0].data": GPU0,
    "nn.utils.rnn.pack_padded_sequence(ones(0)[:, :1], index(0)[1:])": "RuntimeError: 'lengths' argument",
    "F.ctc_loss(ones(0)[:, None].log_softmax(2), index(0)[None, 1:], index('cpu')[1:], index('cpu')[1:])": GPU0,
    "torch.set_rng_state(torch.get_rng_state().cuda())": "TypeError: RNG state",
    "torch.jit.script(nn.Linear(3, 3)).cuda()(ones(0))": GPU0,
    "nn.TransformerEncoderLayer(3, 1, 4).cuda()(ones(0))": GPU0,
    "nn.BatchNorm2d(2).cuda()(nn.Conv2d(1, 2, 1).cuda()(ones(0)[None, None]))": GPU0,
    "nn.Conv2d(1, 2, 1).cuda()(ones('cpu')[None, None])": MIXED,
    "torch.rand(2, device=0, generator=torch.Generator('cuda').manual_seed(1))": GPU0,
    "next(iter(torch.utils.data.DataLoader(ones('cpu'), pin_memory=True))).is_pinned()": "True",
    "by_default('cuda', lambda: torch.ones(2) + torch.tensor([1.0, 2.0]))": GPU0,
    "mixed_precision()": "torch.float16",
    "adam_state(0, 0, fused=True)": GPU0,
    "moved_under_its_optimizer()": MIXED,
    "side_stream()": r"\(False, True, True\)",
    "memory_of(lambda: torch.ones(1024, device=0))": r"\(4096, 0\)",
}
TWO_GPUS = {
    "ones(0) + ones(1)": MIXED,
    "ones(0).sum() + ones(1)": MIXED,
    "torch.cat([ones(0), ones(1)])": MIXED,
    "ones(1)[index(0)]": MIXED,
    "ones(1).copy_(ones(0))": GPU1,
    "ones(1).cuda()": GPU0,
    "ones(torch.device(1))": GPU1,
    "within(torch.cuda.device(1), lambda: ones('cuda'))": GPU1,
    "within(torch.device('cuda:1'), lambda: nn.Linear(2, 2).weight)": GPU1,
    "within(torch.cuda.stream(torch.cuda.Stream(1)), lambda: ones('cuda'))": GPU1,
    "within(torch.cuda.device(1), lambda: in_thread(lambda: ones('cuda')))": GPU0,
    "reloaded(ones(0), map_location={'cuda:0': 'cuda:1'})": GPU1,
    "reloaded(ones('cpu'), map_location=lambda storage, _: storage.cuda(1))": GPU1,
    "gradient(0, lambda x: x.to(1))": GPU0,
    "adam_state(0, 1)": GPU1,
    "nn.DataParallel(nn.Linear(3, 3).cuda())(ones(0))": GPU0,
}


def outcome(expression):
    try:
        value = eval(
            expression, {**globals(), "F": F, "np": np, "copy": copy, "pickle": pickle, "checkpoint": checkpoint}
        )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return str(value.device if isinstance(value, torch.Tensor) else value)


def ones(device):
    return torch.ones(3, 3, device=device)


def index(device):
    return torch.tensor([0, 1], device=device)


def assign(tensor, key, value):
    tensor[key] = value
    return tensor


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def gradient(device, function):
    leaf = ones(device).requires_grad_()
    function(leaf).sum().backward()
    return leaf.grad


def within(context, function):
    with context:
        return function()


def by_default(device, function):
    torch.set_default_device(device)
    try:
        return function()
    finally:
        torch.set_default_device(None)


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def mixed_precision():
    layer, scaler = nn.Linear(3, 3).cuda(), torch.amp.GradScaler("cuda", init_scale=4)
    before = layer.weight.clone()
    with torch.autocast("cuda"):
        output = layer(ones(0))
    scaler.scale(output.float().sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    scaler.update()
    assert torch.allclose(layer.weight, before - 3)
    return output.dtype


def adam_state(first, second, **options):
    model = nn.Sequential(nn.Linear(3, 3).to(first), nn.Linear(3, 3).to(second))
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    model[1](model[0](ones(first)).to(second)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return optimizer.state[model[1].weight]["exp_avg"]


def moved_under_its_optimizer():
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    for device in ("cpu", 0):
        layer.to(device)(ones(device)).sum().backward()
        optimizer.step()


def side_stream():
    stream, default = torch.cuda.Stream(), torch.cuda.current_stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(stream):
        start.record()
        inside = torch.cuda.current_stream() == default
        end.record()
    end.synchronize()
    return inside, torch.cuda.current_stream() == default, start.elapsed_time(end) >= 0


def memory_of(make):
    import gc

    gc.collect()
    before = torch.cuda.memory_allocated(0)
    tensor = make()
    held = torch.cuda.memory_allocated(0) - before
    del tensor
    return held, torch.cuda.memory_allocated(0) - before
