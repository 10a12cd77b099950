"""What the other tests assume of CUDA and NCCL. On real GPUs, a failure here means that the stand-in is wrong."""

from gpu import passes_under_torchrun


def test_collectives_give_the_right_values():
    body = """
        dist.init_process_group("nccl", device_id=device)
        assert total(rank + 1) == 6
        assert ring() == (rank - 1) % 3
        x, three = gpu(rank), gpu(0, 3)
        dist.all_gather_into_tensor(three, x)
        assert three.tolist() == [0, 1, 2]
        dist.reduce_scatter_tensor(x, three)
        assert x.item() == 3 * rank
        dist.broadcast(x, 2)
        assert x.item() == 6
        dist.all_to_all_single(three, gpu(rank + 1, 3))
        assert three.tolist() == [1, 2, 3]
        pair = dist.split_group(split_ranks=[[0, 2]])
        assert rank == 1 or total(rank + 1, pair) == 4
        dist.barrier()
        dist.destroy_process_group()
    """
    passes_under_torchrun(body, nproc=3)


def test_timing_capture_and_faults():
    body = """
        from concurrent.futures import ThreadPoolExecutor
        from pytest import raises

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(10**9)
        end.record()
        assert not end.query(), "the host runs ahead"
        end.synchronize()
        assert start.elapsed_time(end) > 200

        x, y, false = gpu(1), gpu(2), torch.tensor(False).to(device)

        def capture(mode):
            graph = torch.cuda.CUDAGraph()
            with ThreadPoolExecutor() as thread, torch.cuda.graph(graph, capture_error_mode=mode):
                y.copy_(x)
                thread.submit(end.query).exception()
            return graph

        graph = capture("thread_local")
        assert y.item() == 2, "nothing runs during a capture"
        graph.replay()
        assert y.item() == 1
        with raises(RuntimeError, match="previous error during capture"):
            capture("global")

        torch.cuda._sleep(10**8)
        torch._assert_async(false)
        for _ in range(2):
            with raises(RuntimeError, match="device-side assert"):
                x.item()
        os._exit(0)
    """
    passes_under_torchrun(body, nproc=1)
