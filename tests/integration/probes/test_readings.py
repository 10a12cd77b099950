import pytest
import torch

from distdebug.probes.training.readings import block_sums, wrapping_totals


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_summing_in_blocks_gives_each_tensor_its_own_wrapping_sum(dtype):
    random, limits = torch.Generator().manual_seed(0), torch.iinfo(dtype)
    shapes = [(), (0,), (3,), (8192,), (8193,), (2, 3, 50, 70)]
    tensors = [torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=random) for shape in shapes]
    tensors.append(tensors[-1].contiguous(memory_format=torch.channels_last))
    sums, counts = block_sums(tensors)
    assert wrapping_totals(sums.tolist(), counts, limits.bits) == [it.sum(dtype=dtype).item() for it in tensors]
