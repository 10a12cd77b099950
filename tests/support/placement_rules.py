"""Where CUDA puts the result of each expression, or how it refuses. Each expectation is a regular expression.

tests/nccl holds torch's CUDA build to this table, and tests/integration/simulate holds the simulator to it.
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
WRONG_GENERATOR = r"RuntimeError: Expected a '\w+' device type for generator"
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
    "within(torch.inference_mode(), lambda: ones('cpu').cuda())": GPU0,
    "within(torch.inference_mode(), lambda: ones(0).t().reshape(-1).half())": GPU0,
    "within(torch.inference_mode(), lambda: ones(0).cpu())": "cpu",
    "within(torch.inference_mode(), lambda: F.linear(ones(0), ones('cpu')))": MIXED,
    "adam_state(0, 0, fused=True)": GPU0,
    "moved_under_its_optimizer()": MIXED,
    "side_stream()": r"\(False, True, True\)",
    "memory_of(lambda: torch.ones(1024, device=0))": r"\(4096, 0\)",
    # 0-dim CPU tensors, which most pointwise operators take as numbers and most others refuse
    "ones(0).add_(scalar('cpu'))": GPU0,
    "ones(0) > scalar('cpu')": GPU0,
    "ones(0) ** scalar('cpu')": GPU0,
    "scalar('cpu') ** ones(0)": GPU0,
    "scalar(0) + scalar('cpu')": GPU0,
    "ones(0) + torch.ones(1)": MIXED,
    "torch.maximum(ones(0), scalar('cpu'))": GPU0,
    "torch.add(ones(0), 1, out=ones('cpu'))": MIXED,
    "torch.add(ones('cpu'), 1, out=ones(0))": MIXED,
    "ones(0).clamp(min=scalar('cpu'))": MIXED,
    "ones(0).clamp(scalar('cpu'), scalar('cpu'))": MIXED,
    "ones('cpu').clamp(min=scalar(0))": MIXED,
    "ones(0).lerp(ones(0), scalar('cpu'))": GPU0,
    "ones(0).lerp(scalar('cpu'), 0.5)": "RuntimeError",
    "ones(0).addcmul(ones(0), scalar('cpu'))": GPU0,
    "ones(0).addcmul(scalar('cpu'), ones(0))": "RuntimeError",
    "ones(0).addcdiv(ones(0), scalar('cpu'))": MIXED,
    "ones(0).add(ones(0), alpha=scalar('cpu'))": GPU0,
    "ones('cpu').add(ones('cpu'), alpha=scalar(0))": "cpu",
    "torch.atan2(ones(0), scalar('cpu'))": GPU0,
    "ones(0) % scalar('cpu')": GPU0,
    "ones(0) // scalar('cpu')": GPU0,
    "torch.logical_and(mask(0), scalar('cpu', True))": GPU0,
    "mask(0) & scalar('cpu', True)": GPU0,
    "torch.where(mask(0), ones(0), scalar('cpu'))": GPU0,
    "torch.where(scalar('cpu', True), ones(0), ones(0))": GPU0,
    "torch.where(mask('cpu'), ones(0), ones(0))": MIXED,
    "torch.where(mask(0), ones('cpu'), 0.0)": MIXED,
    "torch.where(mask(0), scalar('cpu'), scalar('cpu'))": GPU0,
    "torch.where(mask('cpu'), scalar(0), 0.0)": MIXED,
    "F.mse_loss(scalar(0), scalar('cpu'))": MIXED,
    "F.l1_loss(scalar(0), scalar('cpu'))": GPU0,
    "F.smooth_l1_loss(scalar(0), scalar('cpu'))": "RuntimeError",
    "F.binary_cross_entropy(scalar(0, 0.5), scalar('cpu', 1.0))": MIXED,
    "F.binary_cross_entropy_with_logits(ones(0), ones(0), pos_weight=scalar('cpu'))": GPU0,
    "F.binary_cross_entropy_with_logits(ones(0), ones(0), pos_weight=torch.ones(3))": MIXED,
    "F.cross_entropy(ones(0)[0], scalar('cpu', 1))": MIXED,
    "F.cross_entropy(ones(0)[:2], index(0), weight=torch.ones(3))": MIXED,
    "F.prelu(ones(0), scalar('cpu'))": MIXED,
    "F.layer_norm(ones(0), [3], torch.ones(3))": MIXED,
    "F.batch_norm(ones(0), torch.zeros(3), torch.ones(3))": MIXED,
    "F.linear(ones(0), ones(0), torch.ones(3))": MIXED,
    "F.linear(ones(0), ones(0), scalar('cpu'))": MIXED,
    "F.linear(ones('cpu'), ones(0))": MIXED,
    "torch.addmm(scalar('cpu'), ones(0), ones(0))": MIXED,
    "torch.bmm(ones(0)[None], ones('cpu')[None])": MIXED,
    "torch.dot(ones(0)[0], torch.ones(3))": MIXED,
    "torch.mv(ones(0), torch.ones(3))": MIXED,
    "torch.outer(ones(0)[0], torch.ones(3))": MIXED,
    "torch.einsum('ij,jk', ones(0), ones('cpu'))": MIXED,
    "torch.equal(ones(0), ones('cpu'))": MIXED,
    "torch.equal(scalar(0), scalar('cpu'))": MIXED,
    "torch.isclose(scalar(0), scalar('cpu'))": GPU0,
    "torch.isin(index(0), index('cpu'))": MIXED,
    "torch.isin(index(0), scalar('cpu', 1))": MIXED,
    "torch.bucketize(ones(0), torch.ones(3))": MIXED,
    "torch.bucketize(scalar('cpu'), ones(0)[0])": MIXED,
    "torch.searchsorted(ones(0)[0], 1.0)": GPU0,
    "torch.cat([ones(0), torch.empty(0)])": MIXED,
    "torch.cat([torch.empty(0), ones(0)])": MIXED,
    "torch.cat([ones(0), ones('cpu')])": MIXED,
    "torch.hstack([scalar(0), scalar('cpu')])": MIXED,
    "torch.broadcast_tensors(ones(0), torch.ones(3))[1]": "cpu",
    "torch.meshgrid(index(0), index('cpu'), indexing='ij')[0]": MIXED,
    "ones(0).expand_as(ones('cpu'))": GPU0,
    "ones('cpu').view_as(ones(0))": "cpu",
    # Values, masks and indices
    "ones(0).fill_(scalar('cpu'))": GPU0,
    "ones('cpu').fill_(scalar(0))": "cpu",
    "ones(0).masked_fill(mask(0), scalar('cpu'))": GPU0,
    "ones('cpu').masked_fill(mask('cpu'), scalar(0))": MIXED,
    "ones(0).masked_fill(mask('cpu'), 0)": MIXED,
    "ones(0).masked_fill(scalar('cpu', True), 0)": MIXED,
    "ones('cpu').masked_fill(mask(0), 0)": MIXED,
    "ones(0).masked_scatter(mask(0), ones('cpu'))": MIXED,
    "ones(0).masked_select(mask('cpu'))": MIXED,
    "ones(0).index_fill(0, index(0), scalar('cpu'))": GPU0,
    "ones('cpu').index_fill(0, index('cpu'), scalar(0))": "cpu",
    "ones(0).index_fill(0, index('cpu'), 0)": MIXED,
    "ones(0).index_add(0, index('cpu'), ones(0)[:2])": MIXED,
    "ones(0).index_add(0, scalar('cpu', 1), ones(0)[:1])": MIXED,
    "ones(0).index_copy(0, index('cpu'), ones(0)[:2])": MIXED,
    "ones(0).index_select(0, scalar('cpu', 1))": MIXED,
    "ones('cpu').index_select(0, index(0))": MIXED,
    "ones(0).gather(0, index('cpu')[None])": MIXED,
    "ones(0).scatter(0, index('cpu')[None], 1.0)": MIXED,
    "ones(0).scatter_add(0, index(0)[None], ones('cpu'))": MIXED,
    "ones(0)[0].scatter(0, scalar('cpu', 1), 1.0)": MIXED,
    "ones(0).take(index('cpu'))": MIXED,
    "ones(0).take(scalar('cpu', 1))": MIXED,
    "F.embedding(index(0), ones('cpu'))": MIXED,
    "F.embedding(scalar('cpu', 1), ones(0))": MIXED,
    # Reading and assigning by index
    "ones(0)[index(0), index('cpu')]": GPU0,
    "ones(0)[scalar('cpu', 1)]": GPU0,
    "ones(0)[: scalar('cpu', 1)]": GPU0,
    "ones('cpu')[: scalar(0, 1)]": "cpu",
    "ones('cpu')[[scalar(0, 1), scalar(0, 0)]]": "cpu",
    "ones('cpu')[mask(0)]": MIXED,
    "ones('cpu')[index('cpu'), index(0)]": MIXED,
    "assign(ones('cpu'), index(0), 2.0)": "cpu",
    "assign(ones('cpu'), index(0), torch.ones(2, 3))": "cpu",
    "assign(ones('cpu'), index(0), ones(0)[:2])": MIXED,
    "assign(ones('cpu'), mask(0), 2.0)": "cpu",
    "assign(ones('cpu'), index('cpu'), ones(0)[:2])": MIXED,
    "assign(ones('cpu'), index('cpu'), scalar(0))": "cpu",
    "assign(ones('cpu'), mask('cpu'), scalar(0))": "cpu",
    "assign(ones('cpu'), (0, 0), scalar(0))": "cpu",
    "assign(ones('cpu'), slice(None), scalar(0))": "cpu",
    "assign(ones(0), index('cpu'), ones(0)[:2])": GPU0,
    "assign(ones(0), index('cpu'), torch.ones(2, 3))": MIXED,
    "assign(ones(0), index(0), scalar('cpu'))": GPU0,
    "assign(ones(0), index(0), torch.ones(1))": GPU0,
    "assign(ones(0), mask('cpu'), 2.0)": GPU0,
    "assign(ones(0), mask(0), torch.ones(1))": GPU0,
    "assign(ones(0), slice(None), ones('cpu'))": GPU0,
    "ones('cpu').index_put_((index(0),), scalar('cpu'))": "cpu",
    "ones('cpu').index_put((index(0),), scalar('cpu'))": "cpu",
    "ones(0).index_put_((index('cpu'),), scalar('cpu'))": GPU0,
    "ones(0).repeat_interleave(torch.tensor([1, 1, 1]), 0, output_size=3)": MIXED,
    "ones(0).repeat_interleave(scalar('cpu', 2), 0, output_size=6)": MIXED,
    "ones(0).tensor_split(index('cpu'))[0]": GPU0,
    "ones(0).tensor_split(index(0))[0]": "RuntimeError",
    "ones(0).narrow(0, scalar('cpu', 1), 1)": GPU0,
    "ones('cpu').narrow(0, scalar(0, 1), 1)": "cpu",
    # Constructors and storage
    "torch.ones(scalar(0, 2))": "cpu",
    "torch.arange(scalar(0, 2))": "cpu",
    "torch.full((2,), scalar(0))": "cpu",
    "torch.linspace(scalar(0), scalar(0), 3)": "cpu",
    "torch.linspace(scalar('cpu'), scalar('cpu'), 3, device=0)": GPU0,
    "torch.tensor([scalar(0), scalar(0)])": "cpu",
    "torch.tensor(ones(0))": GPU0,
    "torch.as_tensor(ones(0))": GPU0,
    "torch.asarray(ones(0))": GPU0,
    "torch.Tensor(ones(0))": GPU0,
    "torch.FloatTensor(ones(0))": "TypeError",
    "torch.ones(2, out=ones(0)[0, :2])": GPU0,
    "torch.ones(2, device=0, pin_memory=True)": "RuntimeError",
    "torch.ones(2, pin_memory=True).is_pinned()": "True",
    "ones(0).to('cpu', non_blocking=True).is_pinned()": "True",
    "ones(0).pin_memory()": "RuntimeError",
    "ones(0).is_shared()": "True",
    "ones(0).share_memory_()": GPU0,
    "ones(0).untyped_storage().device": GPU0,
    "ones(0).new(2)": GPU0,
    "ones(0).new_ones(2, device='cpu')": "cpu",
    "ones('cpu').new_ones(2, device=0)": GPU0,
    "ones('cpu').set_(ones(0))": "RuntimeError",
    "ones('cpu').resize_as_(ones(0))": "cpu",
    "ones('cpu').record_stream(torch.cuda.current_stream())": "NotImplementedError",
    # Generators
    "torch.rand(2, device=0, generator=generator('cpu'))": WRONG_GENERATOR,
    "torch.rand(2, generator=generator('cuda'))": WRONG_GENERATOR,
    "torch.randn(2, device=0, generator=torch.default_generator)": WRONG_GENERATOR,
    "torch.randint(2, (2,), generator=generator('cuda'))": WRONG_GENERATOR,
    "torch.randperm(2, generator=generator('cuda'))": WRONG_GENERATOR,
    "torch.randperm(2, device=0, generator=generator('cpu'))": WRONG_GENERATOR,
    "ones(0).normal_(generator=generator('cpu'))": WRONG_GENERATOR,
    "ones('cpu').uniform_(generator=generator('cuda'))": WRONG_GENERATOR,
    "ones(0).uniform_(generator=generator('cuda'))": GPU0,
    "torch.bernoulli(ones(0), generator=generator('cpu'))": WRONG_GENERATOR,
    "torch.multinomial(ones(0), 1, generator=generator('cpu'))": WRONG_GENERATOR,
    "nn.init.kaiming_uniform_(ones(0), generator=generator('cpu'))": WRONG_GENERATOR,
    "next(iter(torch.utils.data.DataLoader(ones('cpu'), shuffle=True, generator=generator('cuda'))))": WRONG_GENERATOR,
    "by_default('cuda', lambda: next(iter(torch.utils.data.DataLoader(range(2), shuffle=True))))": WRONG_GENERATOR,
    "generator('cuda').device": "cuda$",
    "generator('cuda:0').device": GPU0,
    "generator('cuda').get_state()": "cpu",
    "ones(0).bernoulli_(ones('cpu'))": GPU0,
    "torch.normal(ones(0), scalar('cpu'))": MIXED,
    "torch.normal(ones(0), ones('cpu'))": MIXED,
    # Gradients
    "set_attribute(nn.Parameter(ones(0)), 'grad', ones('cpu'))": MIXED,
    "set_attribute(nn.Parameter(ones('cpu')), 'grad', ones(0))": MIXED,
    "set_attribute(nn.Parameter(ones(0)), 'grad', ones(0))": GPU0,
    "set_attribute(nn.Parameter(scalar(0)), 'grad', scalar('cpu'))": MIXED,
    "set_attribute(nn.Parameter(ones(0)), 'data', ones('cpu'))": "cpu",
    "set_attribute(nn.Parameter(ones('cpu')), 'data', ones(0))": GPU0,
    "(ones(0).requires_grad_() * 2).backward(ones('cpu'))": "RuntimeError",
    "ones(0).requires_grad_().sum().backward(scalar('cpu'))": "None",
    "gradient('cpu', lambda x: x.sum() * ones(0))": "cpu",
    "gradient(0, lambda x: x * scalar('cpu'))": GPU0,
    "gradient(0, lambda x: x[index('cpu')])": GPU0,
    "gradient('cpu', lambda x: ones(0).copy_(x))": "cpu",
    "gradient(0, lambda x: ones('cpu').copy_(x))": GPU0,
    "gradient('cpu', lambda x: assign(ones(0), 0, x[0]))": "cpu",
    # Lists of tensors, and the rest
    "torch._foreach_add([ones(0)], [ones('cpu')])[0]": MIXED,
    "torch._foreach_add([ones(0), ones('cpu')], 1)[1]": "cpu",
    "torch._foreach_mul([ones(0)], scalar('cpu'))[0]": GPU0,
    "torch._foreach_mul([ones('cpu')], scalar(0))[0]": "RuntimeError",
    "torch._foreach_add([ones(0)], [scalar('cpu')])[0]": GPU0,
    "torch._foreach_add_([scalar('cpu')], [scalar(0)])": MIXED,
    "torch._foreach_norm([ones('cpu'), ones(0)])[1]": GPU0,
    "nn.utils.rnn.pad_sequence([ones(0), ones('cpu')])": GPU0,
    "nn.utils.rnn.pad_sequence([ones('cpu'), ones(0)])": "cpu",
    "torch.block_diag(ones(0), ones('cpu'))": MIXED,
    "torch.complex(ones(0), scalar('cpu'))": MIXED,
    "torch.cdist(ones(0), ones('cpu'))": MIXED,
    "torch.quantile(ones(0), scalar('cpu', 0.5))": MIXED,
    "torch.slice_scatter(ones(0), ones('cpu'))": GPU0,
    "torch.select_scatter(ones('cpu'), ones(0)[0], 0, 0)": "cpu",
    "nn.GRU(3, 3).cuda()(ones(0), torch.zeros(1, 3))[0]": MIXED,
    "F.scaled_dot_product_attention(ones(0), ones(0), ones(0), attn_mask=ones('cpu'))": MIXED,
    "F.pad(ones(0), (1, 1))": GPU0,
    "F.dropout(ones(0))": GPU0,
    "F.one_hot(index(0), 2)": GPU0,
    "ones(0).apply_(abs)": "TypeError",
    "ones(0).numpy(force=True).shape": r"\(3, 3\)",
    "ones(0) * np.ones(3)": "TypeError",
    "ones(0) * np.float32(2)": GPU0,
    "ones(0)[np.array([0, 1])]": GPU0,
    "ones(0).copy_(ones('meta'))": "NotImplementedError",
    "ones('meta').cuda()": "NotImplementedError",
    "ones(0).to('meta')": "meta",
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
    "ones(1).fill_(scalar(0))": GPU1,
    "ones(1) * scalar(0)": MIXED,
    "ones(1).masked_fill(mask(1), scalar(0))": GPU1,
    "torch.where(mask(1), ones(1), scalar(0))": GPU1,
    "assign(ones(1), index(0), 2.0)": GPU1,
    "assign(ones(1), index(1), scalar(0))": GPU1,
    "assign(ones(1), index(1), ones(0)[:2])": MIXED,
    "assign(ones(1), 0, ones(0)[0])": GPU1,
    "torch.rand(2, device=1, generator=generator('cuda:0'))": GPU1,
    "set_attribute(nn.Parameter(ones(1)), 'grad', ones(0))": "RuntimeError",
    "set_attribute(nn.Parameter(ones(1)), 'data', ones(0))": GPU0,
    "ones(1).type(torch.cuda.HalfTensor)": GPU1,
    "ones(0).type_as(ones(1))": GPU1,
    "ones(1).to('cuda')": GPU0,
    "ones(1).new_zeros(2, device='cuda')": GPU0,
    "torch.zeros_like(ones(1), device='cuda')": GPU0,
}
RULES = ONE_GPU | TWO_GPUS

# The simulator does not follow CUDA in these.
NOT_SIMULATED = {"ones(0).untyped_storage().device", "torch.FloatTensor(ones(0))"}
# These depend on what a kernel computes, or on NCCL within one process. The stand-in has neither.
NEED_REAL_GPUS = {
    "mixed_precision()",
    "nn.DataParallel(nn.Linear(3, 3).cuda())(ones(0))",
    "ones('cpu')[mask(0)]",
    "ones(0).sum().item()",
    "repr(ones(0))[-16:]",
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


def scalar(device, value=2.0):
    return torch.tensor(value, device=device)


def mask(device):
    return torch.tensor([True, False, True], device=device)


def generator(device):
    return torch.Generator(device).manual_seed(1)


def set_attribute(tensor, name, value):
    setattr(tensor, name, value)
    return getattr(tensor, name)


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
