import os
import signal
from pathlib import Path

import pytest
from helpers import SUM, check, eventually, ok


def test_exception_names_rank_line_chain_and_locals(script):
    job = script(
        """
        def step(batch, width):
            try:
                return nn.Linear(width, 1)(batch)
            except RuntimeError as error:
                raise ValueError("bad batch") from error  # here
        step(torch.ones(4, 7 if rank == 2 else 8), 8)
        dist.barrier()
        """,
        3,
    )
    report = job.wait()
    words = ("ValueError: bad batch", "mat1 and mat2", "That caused:", "float32[4,7] on cpu", "ending in torch")
    check(report, "failed", "exception", [2], *words, "Ranks 0-1 are only waiting, in barrier")
    assert len(report.findings) == 1
    assert "Traceback" in job.logs(2)
    assert job.eval("batch.shape[1]", 2) == {2: 7}


def test_ranks_that_fail_alike_are_shown_once_and_others_apart(script):
    report = script("if rank == 3:\n    1 / 0\n{}[f'key{rank}']", 4).wait()
    assert sorted(finding.ranks for finding in report.findings) == [[0, 1, 2], [3]]
    assert "On rank 1: KeyError: 'key1'" in str(report)


@pytest.mark.parametrize(
    ("ending", "rule", "words"),
    [
        ("sys.exit(3)", "exit", "called sys.exit(3)"),
        ("sys.exit('no data')", "exit", "called sys.exit('no data')"),
        ("sys.exit()", "exit", "called sys.exit(0)"),
        ("os._exit(4)", "exit", "called os._exit(4)"),
        ("os._exit(0)", "exit", "called os._exit(0)"),
        ("ctypes.string_at(0)", "signal", "died of SIGSEGV"),
        ("os.abort()", "signal", "died of SIGABRT"),
        ("signal.raise_signal(signal.SIGTERM)", "signal", "died of SIGTERM"),
    ],
)
def test_silent_end_is_named_with_its_line_although_stderr_is_silenced(script, ending, rule, words):
    report = script(
        f"""
        import ctypes, signal
        dist.barrier()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if rank == 1:
            {ending}  # here
        dist.all_reduce(torch.ones(1))
        """,
        3,
    ).wait()
    check(report, "failed", rule, [1], words)
    assert len(report.findings) == 1


@pytest.mark.parametrize("ending", ["sys.exit(0)", "os._exit(0)", "import atexit; atexit.register(os._exit, 0)"])
def test_a_clean_exit_at_the_end_is_no_failure(script, ending):
    ok(script(f"dist.barrier()\n{ending}").wait())


def test_an_abort_after_the_code_has_returned_is_only_a_remark(script):
    job = script("while rank and not os.path.exists('go'): time.sleep(0.01)")
    eventually(lambda: job.report().results)
    job.eval("os.abort()", 0)
    assert "SIGABRT" in eventually(lambda: job.report().notes)[0]
    Path("go").touch()
    ok(job.wait())


def test_sigkill_weighs_the_memory_evidence(cells):
    job = cells()
    job.run("dist.barrier(); time.sleep(600) if rank else dist.barrier()", timeout=0.5)
    os.kill(job.eval("os.getpid()")[1], signal.SIGKILL)
    check(job.wait(), "failed", "signal", [1], "SIGKILL", "Its memory was", "out-of-memory")
    report = job.run(SUM)
    assert report.status == "failed"
    assert "restart()" in str(report)
    job.restart()
    assert ok(job.run("import torch, torch.distributed as dist\n" + SUM)) == {0: 200, 1: 200}


def test_exception_hidden_behind_a_barrier_in_finally(script):
    report = script(
        """
        try:
            assert rank != 1, "bad shard"  # here
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
        """,
        3,
    ).wait()
    check(report, "failed", "exception-in-cleanup", [1], "bad shard")


def test_syntax_error_points_at_its_line(script):
    check(script("x = 1\ndef broken(:  # here\n").wait(), "failed", "exception", [0, 1], "SyntaxError")


def test_objects_that_misbehave_do_not_hide_the_failure(script):
    report = script("""
        class Awkward(Exception):
            def __str__(self): raise RuntimeError
            def __repr__(self): time.sleep(600)
        awkward, name = Awkward(), "\\udcff"
        raise awkward  # here
    """).wait()
    check(report, "failed", "exception", [0, 1], "Awkward")


@pytest.mark.parametrize(
    ("fault", "rule", "words"),
    [
        ("{}['label']", "worker-exception", "KeyError: 'label'"),
        ("__import__('ctypes').string_at(0)", "worker-died", "died of SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "worker-died", "died of SIGKILL"),
        ("os._exit(7)", "worker-died", "exited with code 7"),
    ],
)
def test_dataloader_worker_failure(script, fault, rule, words):
    mark = "" if fault.startswith("os.") else "  # here"
    report = script(f"""
        class Data(Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                if rank == 1 and index == 0:
                    {fault}{mark}
                return index
        for batch in DataLoader(Data(), num_workers=1):
            dist.barrier()
    """).wait()
    check(report, "failed", rule, [1], words)


@pytest.mark.slow
def test_a_dead_worker_that_torch_finds_by_polling_has_its_signal_too(script):
    report = script(
        """
        import signal
        from torch.utils.data._utils import signal_handling
        signal_handling._SIGCHLD_handler_set = True
        for batch in DataLoader([0], num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            pass
    """,
        1,
    ).wait()
    check(report, "failed", "worker-died", [0], "died of SIGKILL")


def test_a_worker_whose_connection_breaks_before_its_death_is_known(script):
    report = script("""
        import threading
        def hang_up(worker):
            threading.Timer(0.05, os.kill, [worker, 9]).start()
            raise ConnectionResetError
        class Batch:
            def __init__(self, _): pass
            def __reduce__(self): return (hang_up, (os.getpid(),)) if rank else (int, ())
        for batch in DataLoader(range(4), num_workers=1, collate_fn=Batch):
            dist.barrier()
    """).wait()
    check(report, "failed", "worker-died", [1], "died of SIGKILL")


@pytest.mark.parametrize(
    ("value", "path", "words"),
    [
        ("lambda x: x", "", "lambda"),
        ("enum.Enum('Options', 'A B').A", "", "`Options` cannot be imported"),
        ("{'file': open(__file__)}", "['file']", "TextIOWrapper"),
        ("[1, threading.Lock()]", "[1]", "in the worker"),
        ("collections.defaultdict(lambda: 0)", ".default_factory", "lambda"),
        ("local_instance()", "", "defined inside a function"),
    ],
)
def test_unpicklable_dataset_gives_the_path_to_the_object(script, value, path, words):
    report = script(f"""
        import collections, enum, threading, types
        def local_instance():
            class Local: pass
            return Local()
        class Data(Dataset):
            def __len__(self): return 4
        inner = Data()
        inner.itself, inner.tensor = inner, torch.ones(3)
        inner.config = types.SimpleNamespace(option={value})
        data = torch.utils.data.ConcatDataset([inner])
        iter(DataLoader(data, num_workers=1, multiprocessing_context="spawn"))  # here
    """).wait()
    check(report, "failed", "unpicklable-dataset", [0, 1], f"`dataset.datasets[0].config.option{path}`", words)


def test_ddps_unfinished_reduction_names_the_unused_parameters(script):
    report = script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.frozen = nn.Linear(2, 2).requires_grad_(False)
                self.used, self.spare = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
            def forward(self, x): return self.used(x)
        model = DDP(Net())
        for _ in range(2):
            model(torch.ones(2)).sum().backward()  # here
    """).wait()
    check(report, "failed", "unused-parameters", [0, 1], "1, spare.weight got no gradient")


def test_ddps_ready_twice_names_the_parameter(script):
    report = script("""
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.shared = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
            def forward(self, x):
                x = checkpoint(self.shared, self.first(x), use_reentrant=True)
                return checkpoint(self.shared, x, use_reentrant=True)
        model = DDP(Net())
        model(torch.ones(2)).sum().backward()  # here
    """).wait()
    check(report, "failed", "ready-twice", [0, 1], "shared.weight")


@pytest.mark.parametrize("others", ["dist.barrier()", "pass"])
def test_the_users_own_connection_error_is_not_taken_for_a_lost_rank(script, others):
    body = f"if rank == 1:\n    raise RuntimeError('Connection reset by peer')  # here\n{others}"
    check(script(body, 3).wait(), "failed", "exception", [1], "Connection reset by peer")
