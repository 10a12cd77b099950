"""Shared tensors and multiprocessing's objects reach the ranks as themselves, and other tensors as copies."""

import gc
import multiprocessing

import psutil
import pytest
import torch
import torch.multiprocessing as mp
from helpers import eventually, ok

import distdebug

CONTEXT = mp.get_context("spawn")
WARM = {"OMP_NUM_THREADS": 1}


@pytest.fixture
def mark():
    """A function that adds 1 to its rank's element of each tensor."""

    def mark(*tensors):
        for tensor in tensors:
            tensor[torch.distributed.get_rank()] += 1

    return mark


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_launch_shares_only_the_shared_tensors_also_after_a_restart(mark, method):
    shared, private = torch.zeros(2, 2).share_memory_(), torch.zeros(2)
    job = distdebug.launch(mark, args=(shared[1], private), start_method=method)
    ok(job.wait())
    job.restart()
    ok(job.wait())
    assert (shared.tolist(), private.tolist(), private.is_shared()) == ([[0, 0], [2, 2]], [0, 0], False)


def test_spawn_shares_every_tensor_in_its_arguments_but_no_global():
    given, captured = torch.zeros(2, dtype=torch.uint16), torch.zeros(2)  # newer dtypes are pickled differently

    def work(rank, _names, batch):
        batch["x"][rank] = captured[rank] = 1

    ok(distdebug.spawn(work, ({}.keys(), {"x": given}), 2, env=WARM).wait())
    assert (given.tolist(), captured.tolist()) == ([1, 1], [0, 0])


def test_hogwild_trains_a_model_with_more_tensors_than_a_fork_server_can_pass():
    def train(model, lock):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        sum(model.parameters()).sum().backward()
        with lock:
            optimizer.step()

    model = torch.nn.ParameterList(torch.zeros(1) for _ in range(300)).share_memory()
    ok(distdebug.launch(train, args=(model, CONTEXT.Lock())).wait())
    assert {each.item() for each in model} == {-2}


def test_queues_events_barriers_values_and_pipes_work_also_after_a_restart():
    def work(rank, inbox, outbox, go, barrier, total, array, pipe):
        go.wait()
        with total.get_lock():
            total.value += inbox.get()
        barrier.wait()
        array[rank] += 1
        outbox.put(total.value)
        if rank == 0:
            pipe.send("done")

    inbox, outbox, go = CONTEXT.SimpleQueue(), CONTEXT.Queue(), CONTEXT.Event()
    array, (ours, theirs) = CONTEXT.Array("i", 2), CONTEXT.Pipe()
    job = distdebug.spawn(work, (inbox, outbox, go, CONTEXT.Barrier(2), CONTEXT.Value("i"), array, theirs), 2, env=WARM)
    theirs.close()
    gc.collect()  # the barrier and the value are the job's alone by now
    go.set()
    for launches in (1, 2):
        inbox.put(1)
        inbox.put(10)
        assert [outbox.get(timeout=60), outbox.get(timeout=60), ours.recv()] == [11 * launches, 11 * launches, "done"]
        ok(job.wait())
        assert list(array) == [launches] * 2
        job.restart()


def test_push_shares_and_tensors_pass_through_a_queue(cells):
    job, shared, queue = cells(), torch.zeros(2).share_memory_(), CONTEXT.Queue()
    job.push(shared=shared, queue=queue)
    ok(job.run("shared[rank] = rank + 1; queue.put(torch.full((1,), rank))"))
    assert shared.tolist() == [1, 2]
    assert {queue.get(timeout=60).item() for _ in range(2)} == {0, 1}
    shared += 10
    assert job.eval("shared.tolist()", 1)[1] == [11, 12]


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] == "spawn", reason="needs the fork start method")
def test_a_queue_of_the_fork_context_is_refused_with_the_remedy():
    with pytest.raises(distdebug.UsageError, match=r'args\[0\].*get_context\("spawn"\)'):
        distdebug.launch(print, args=(mp.get_context("fork").Queue(),))


def test_a_job_that_is_closed_as_it_starts_keeps_no_descriptors(mark):
    tensors = [torch.zeros(2).share_memory_() for _ in range(20)]
    ok(distdebug.launch(int).wait())
    gc.collect()
    before = psutil.Process().num_fds()
    distdebug.launch(mark, args=tensors).close()
    eventually(lambda: gc.collect() is not None and psutil.Process().num_fds() <= before)


@pytest.mark.slow
def test_a_shared_global_reaches_a_spawned_dataloader_worker(cells):
    job = cells(2)
    job.push(table=torch.arange(2).share_memory_())
    code = """
        class Rows(Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return table[index].item()
        list(DataLoader(Rows(), batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    """
    assert ok(job.run(code, ranks=0)) == {0: [0, 1]}


@pytest.mark.slow
def test_manager_proxies_work():
    with CONTEXT.Manager() as manager:
        seen = manager.dict()
        ok(distdebug.spawn(lambda rank, seen: seen.update({rank: rank}), (seen,), 2, env=WARM).wait())
        assert dict(seen) == {0: 0, 1: 1}


@pytest.mark.slow
def test_the_file_system_strategy_survives_a_restart(mark, monkeypatch):
    monkeypatch.setattr(mp, "_sharing_strategy", "file_system")
    shared = torch.zeros(2).share_memory_()
    job = distdebug.launch(mark, args=(shared,))
    for _ in range(2):
        ok(job.wait())
        job.restart()
    ok(job.wait())
    assert shared.tolist() == [3, 3]
