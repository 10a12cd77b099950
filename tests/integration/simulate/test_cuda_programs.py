"""Correct CUDA code runs on simulated GPUs, or is told that it has reached their limit."""

import pytest
from helpers import check, ok

import distdebug

SETUP = """
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

rank, mesh, Op = dist.get_rank(), init_device_mesh("cuda", (2,)), dist.ReduceOp

def gpu(values):
    return torch.tensor(values, device="cuda")

def after(collective, output, *args):
    collective(output, *args)
    return [part.tolist() for part in output]
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with distdebug.start(2, simulate_gpus=2, out=tmp_path_factory.mktemp("run")) as job:
        ok(job.run(SETUP))
        yield job


# Each expression, with its value on rank 1.
EXPRESSIONS = {
    "torch.compile(nn.Sequential(nn.Linear(1, 1)).cuda())(gpu([1.0])).is_cuda": True,
    "after(dist.all_reduce, gpu([2 + 3 * rank, -2 - 3 * rank]), Op.AVG)": [3, -3],
    "after(dist.reduce, gpu([2 + 3 * rank]), 1, Op.AVG)": [3],
    "after(dist.reduce_scatter, gpu([0]), [gpu([1]), gpu([2 + 3 * rank])], Op.AVG)": [3],
    "after(dist.all_reduce, gpu([2.0]), dist._make_nccl_premul_sum(0.25))": [1.0],
    "dist.all_reduce(t := gpu([True])) or t.view(torch.uint8).item()": 1,
    "after(dist.all_gather, [gpu([0]), gpu([0, 0])], gpu([[1], [2, 3]][rank]))": [[1], [2, 3]],
    "after(dist.reduce_scatter, gpu([0] * (rank + 1)), [gpu([1]), gpu([2, 3])])": [4, 6],
    "after(dist.all_to_all, [gpu([0]), gpu([0, 0])], [gpu([[1], [2, 3]][rank])] * 2)": [[1], [2, 3]],
    "after(dist.broadcast, gpu([rank + 1.0]).to(torch.float8_e4m3fn), 0)": [1.0],
    "(work := (dist.irecv if rank else dist.isend)(gpu([1]), 1 - rank)).wait() and work.wait()": True,
    "dist.get_process_group_ranks(dist.split_group(split_ranks=[[0], [1]]))": [1],
    "dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)).size()": 2,
    "torch.export.export(nn.Linear(1, 1).cuda(), (gpu([1.0]),)).module()(gpu([1.0])).is_cuda": True,
    "torch.autocast('cuda')(lambda: gpu([6e4, 6e4]).half().sum().item())()": 120_000,
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_what_cuda_and_nccl_can_do(job, expression):
    report = job.run(expression)
    assert ok(report)[1] == EXPRESSIONS[expression]
    assert not report.notes


def test_collectives_enter_gloo_without_the_gil(job):
    code = """
from unittest import mock
with mock.patch.object(torch._C._SafeKernelFunction, "call_boxed") as holding_the_gil:
    dist.all_reduce(on_gpu := gpu([1]))
    dist.all_reduce(on_cpu := torch.tensor([2]), group=dist.new_group(backend="gloo"))
dist.all_reduce(on_cpu, group=dist.new_group(backend="cpu:gloo"))
holding_the_gil.call_count, on_gpu.item(), on_cpu.item()"""
    assert ok(job.run(code))[1] == (0, 2, 8)


def test_loading_from_rank_0_into_a_meta_model(job):
    code = """
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
        model = fully_shard(nn.Linear(1, 2, bias=False, device="meta"))
        saved = {} if rank else {"weight": torch.tensor([[3.0], [4.0]])}
        set_model_state_dict(model, saved, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
        str(model.weight.device), model.weight.to_local().item()
    """
    assert ok(job.run(code)) == {0: ("cuda:0", 3), 1: ("cuda:1", 4)}


@pytest.mark.parametrize("options", ["dict(is_causal=True)", "dict(attn_mask=place(mask, Replicate()), scale=0.3)"])
def test_attention_over_sharded_heads_equals_plain_attention(job, options):
    code = f"""
        torch.manual_seed(0)
        data, mask = [torch.randn(2, heads, 6, 8).cuda() for heads in (4, 2, 2)], torch.rand(6, 6).cuda() > 0.5
        def attend(place):
            inputs = [place(tensor.clone(), Shard(1)).requires_grad_() for tensor in data]
            output = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **{options})
            return output, *torch.autograd.grad(output.square().sum(), inputs)
        plain, sharded = attend(lambda tensor, _: tensor), attend(lambda t, how: distribute_tensor(t, mesh, [how]))
        [torch.allclose(a, b.full_tensor(), atol=1e-5) for a, b in zip(plain, sharded)]
    """
    assert ok(job.run(code))[1] == [True] * 4


def test_attention_with_a_kernel_that_only_cuda_has(job):
    code = """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8).cuda())
        output.mean().item()
    """
    assert ok(job.run(code))[1] == 1


def test_flex_attention_equals_plain_attention(job):
    code = """
        from torch.nn.attention.flex_attention import flex_attention
        data = torch.randn(1, 1, 4, 16).cuda().requires_grad_()
        flexible = flex_attention(data, data, data, lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf))
        plain = F.scaled_dot_product_attention(data, data, data, is_causal=True)
        torch.allclose(*(torch.autograd.grad(output.sum(), data)[0] for output in (flexible, plain)), atol=1e-4)
    """
    assert ok(job.run(code))[1] is True


def test_replicas_of_a_dtensor_draw_the_same_numbers_and_shards_do_not(job):
    code = """
        torch.manual_seed(0)
        torch.rand(rank)  # which leaves the ranks' CPU generators apart
        tensors = [distribute_tensor(torch.empty(4).cuda(), mesh, [how]) for how in (Replicate(), Shard(0))]
        [tensor.normal_().to_local().tolist() for tensor in tensors]
    """
    (replica, shard), (other_replica, other_shard) = ok(job.run(code)).values()
    assert replica == other_replica
    assert shard != other_shard


def test_a_ddp_communication_hook_works_on_the_gpu(job):
    code = """
        def hook(_, bucket):
            future = dist.all_reduce(bucket.buffer().mul_(gpu([1.0])), async_op=True).get_future()
            return future.then(lambda done: done.value()[0] / gpu([4.0]))
        model = DDP(nn.Linear(1, 1).cuda())
        model.register_comm_hook(None, hook)
        model(gpu([1.0])).backward()
        model.module.bias.grad.item()
    """
    assert ok(job.run(code))[1] == 0.5


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.utilization()",
        "torch.cuda.CUDAGraph()",
        "torch.cuda.MemPool()",
        "torch.cuda.Event().ipc_handle()",
        "torch.cuda.get_device_properties().pci_bus_id",
        "torch.fft.fft(gpu([1.0, 2.0]).half())",
        "torch.ops.aten._scaled_dot_product_cudnn_attention(*torch.ones(3, 1, 1, 2, 8).cuda(), None, False)",
        "import fused_kernels_cuda",
    ],
)
def test_a_limit_of_the_simulator_is_not_the_users_bug(job, code):
    check(job.run(code), "failed", "not-simulated", [0, 1], "the simulator's limit")


@pytest.mark.parametrize("code", ["torch.cuda.Event().recrod()", "gpu([1.0]) @ gpu([1.0, 2.0])", "import absent"])
def test_the_users_bug_is_not_a_limit_of_the_simulator(job, code):
    check(job.run(code), "failed", "exception", [0, 1])
