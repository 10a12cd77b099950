"""CUDA graphs. An event query from any thread would invalidate a capture."""

from gpu import verdict
from helpers import ok


def test_a_capture_survives_while_an_op_is_pending(script):
    job = script("""
        def capture(seconds):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):  # not torch.cuda.graph, which would first wait for the pending op
                graph.capture_begin()
                y.copy_(x)
                time.sleep(seconds)  # a large model takes this long, and our threads poll many times meanwhile
                graph.capture_end()
            return graph

        dist.init_process_group("nccl")
        x, y, pending, stream = gpu(1), gpu(2), gpu(1), torch.cuda.Stream()
        capture(0); total(); ready()
        if rank == 0:
            dist.all_reduce(pending)
            graph = capture(1)
            signal("captured")
            graph.replay()
            assert y.item() == 1
        else:
            wait_for("captured")
            dist.all_reduce(pending)
        assert pending.item() == 2
        dist.destroy_process_group()
    """)
    ok(verdict(job))


def test_a_captured_all_reduce_is_quiet_and_replays(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        x, graph = gpu(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
        for _ in range(2):
            graph.replay()
        assert x.item() == 16
        assert total() == 2
        del graph  # NCCL does not let go of a communicator that a graph still uses
        dist.destroy_process_group()
    """)
    ok(verdict(job))
