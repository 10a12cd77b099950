"""Correct programs that look suspicious. Each runs on three ranks, after `GLOO`."""

LEGAL = {
    "async ops in opposite orders": """
        groups = [dist.new_group(), dist.new_group()][:: -1 if rank else 1]
        works = [dist.all_reduce(torch.ones(2), group=group, async_op=True) for group in groups]
        time.sleep(0.3 * rank)
        for work in works: work.wait()
    """,
    "an async op across a transfer": """
        if rank == 0:
            work = dist.barrier(async_op=True); time.sleep(0.4); dist.send(torch.ones(1), 1); work.wait()
        else:
            if rank == 1: dist.recv(torch.ones(1), 0)
            dist.barrier()
    """,
    "a pipeline whose last stage shares its loss": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        part = nn.Linear(2, 2)
        schedule = ScheduleGPipe(PipelineStage(part, rank, world, "cpu"), 4, loss_fn=nn.MSELoss())
        optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
        for batch in torch.rand(3, 4, 2):
            losses = []
            optimizer.zero_grad(); schedule.step(*[batch][rank:], target=batch, losses=losses); optimizer.step()
            if losses: dist.broadcast(sum(losses).detach(), world - 1)
            else: dist.broadcast(torch.zeros(()), world - 1)
    """,
    "roles on different lines": """
        for step in range(3):
            if rank == step: dist.broadcast(torch.ones(2), step)
            else: dist.broadcast(torch.empty(1, 2), step)
            if rank: dist.all_reduce(torch.ones(1))
            else: dist.all_reduce(torch.rand(1))
    """,
    "a placeholder where there is no data": """
        for step in range(3):
            if (rank, step) == (1, 2):
                dist.all_reduce(torch.zeros(1))
                continue
            dist.all_reduce(torch.ones(1))
    """,
    "a flag that says when a rank is done": """
        def run():
            for step in range(3 + rank):
                going = torch.ones(1); dist.all_reduce(going)
                if going < world: return
            dist.all_reduce(torch.tensor([0.0]))
        run()
    """,
    "a loop over each rank's own keys": """
        for name, value in {f"file{rank}{n}": torch.ones(1) for n in range(2)}.items(): dist.all_reduce(value)
    """,
    "join": """
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), find_unused_parameters=True)
        with model.join():
            for batch in DataLoader(torch.rand(4 + 2 * rank, 2), 2): model(batch).sum().backward()
    """,
    "uneven all_to_all": """
        out = torch.empty(6, 2)
        dist.all_to_all_single(out, torch.ones(3 * (rank + 1), 2), [1, 2, 3], [rank + 1] * 3)
    """,
    "recv from any source": """
        if rank == 0:
            time.sleep(0.3)
            dist.recv(torch.ones(1)); dist.recv(torch.ones(1)); dist.recv(torch.ones(5), 1)
        else:
            time.sleep(0.3 * rank); dist.send(torch.ones(1), 0)
        if rank == 1:
            time.sleep(0.8); dist.send(torch.ones(5), 0)
        dist.barrier()
    """,
    "a thread that sends while the main one waits": """
        import threading
        def later():
            time.sleep(0.6); dist.send(torch.ones(1), (rank + 1) % world)
        threading.Thread(target=later).start()
        dist.recv(torch.ones(1), (rank - 1) % world)
    """,
    "a wait with a timeout that is caught": """
        import datetime
        if rank == 0:
            try: dist.irecv(torch.ones(1), 1).wait(datetime.timedelta(seconds=0.6))
            except RuntimeError: pass
    """,
    "groups of one, and groups made only by their members": """
        dist.barrier(dist.new_group([rank]))
        if rank: dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
    """,
    "objects, sparse tensors and rooted ops": """
        dist.all_gather_object([None] * world, "x" * rank)
        dist.broadcast_object_list([list(range(rank))], 1)
        dist.gather_object(rank, None if rank else [None] * world)
        dist.scatter(torch.ones(2), [torch.ones(2)] * world if rank == 2 else None, src=2)
        dist.reduce(torch.ones(2), 1)
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.monitored_barrier()
        send = dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % world)
        ops = [send, dist.P2POp(dist.irecv, torch.ones(1), (rank - 1) % world)]
        for work in dist.batch_isend_irecv(ops): work.wait()
    """,
    "a world of its own": """
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1 + rank))
    """,
    "TorchScript": """
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        for model in (torch.jit.script(net), torch.jit.trace(net, torch.rand(3, 2)), DDP(torch.jit.script(net))):
            model(torch.rand(3, 2)).sum().backward()
    """,
    "a timer that sends later": """
        import threading
        threading.Timer(0.6, dist.send, (torch.ones(1), (rank + 1) % world)).start()
        dist.recv(torch.ones(1), (rank - 1) % world)
    """,
    "data moved as bytes": """
        dist.broadcast(torch.empty(8, dtype=torch.uint8) if rank else torch.ones(2), 0)
    """,
    "independent models whose scores are gathered at the end": """
        model = nn.Linear(2, 1); optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 + rank))
        model(torch.rand(2)).backward(); optimizer.step()
        dist.all_gather_object([None] * world, model.bias.item())
    """,
    "a recv of the size that was sent first": """
        size = torch.tensor(3)
        if rank == 0: dist.send(size, 1); dist.send(torch.ones(3), 1)
        if rank == 1: dist.recv(size, 0); dist.recv(torch.empty(8)[:size], 0)
    """,
    "a fork and a pool": """
        import multiprocessing
        with multiprocessing.Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
        if (child := os.fork()) == 0: sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        dist.barrier()
    """,
}
