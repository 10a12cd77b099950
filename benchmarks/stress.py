"""Runs a training job again and again, with a fault at a random moment.

    python benchmarks/stress.py [RUNS [SEED [WAY...]]]

No run may leave a process, a port or a descriptor behind, lose a line that was written, leave a recording that cannot
be read, or blame the wrong rank. A run's seed fixes its fault, its victim and its delay. The runs take the ways in
turn: launch, spawn, watch and verify, unless some are given.
"""

import gc
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from harness import ENVIRONMENT, free_port

import distdebug

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
sys.dont_write_bytecode = True  # under a limit on file sizes, Python would leave half a .pyc
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
name = sys.argv[1] + ".alone" * (dist.get_world_size() == 1)
os.symlink(str(os.getpid()), f"{name}.pid{rank}")
tally = os.open(f"{name}.tally{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
loader = torch.utils.data.DataLoader(torch.randn(200_000, 4), 2, num_workers=1, multiprocessing_context="fork")
for n, batch in enumerate(loader):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"line {n}")
    os.write(tally, b".")
    if name.endswith(".alone"):  # verify's reference would be done before the fault
        time.sleep(600)
"""
SUM = "import torch, torch.distributed as dist; t = torch.ones(1); dist.all_reduce(t); t.item()"
SPAWNER = """
import sys, loopback, stress, torch.multiprocessing as mp
mp.start_processes(stress.as_rank, (sys.argv[1], int(sys.argv[2]), sys.argv[3]), int(sys.argv[2]), start_method="fork")
"""
KERNEL = "import sys, stress; stress.Run(int(sys.argv[1]), sys.argv[2]).launch().wait()"
NO_ROOM = "(limits := __import__('resource')).setrlimit(limits.RLIMIT_FSIZE, (8192, -1))"  # the tally still fits
WAYS = ("launch", "spawn", "watch", "verify")
PATIENCE = 60


def eventually(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"timed out {describe()}"
        time.sleep(0.01)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def as_rank(rank, name, nproc, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(nproc), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.argv[1:] = [name]
    runpy.run_path("train.py", run_name="__main__")


class Verification:
    """Runs `verify` in a thread, so that a fault can treat it as a job."""

    def __init__(self, run, steps=1000, **options):
        self._pool = ThreadPoolExecutor()
        self.wait = self._pool.submit(run.verify, steps, **options).result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown(wait=False)


class Run:
    def __init__(self, seed, way):
        self.seed, self.way = seed, way
        self.random = random.Random(seed)
        self.name = f"run{seed}"
        self.nproc = self.random.randint(2, 4)
        self.victim = self.random.randrange(self.nproc)
        self.delay = self.random.random() * 0.2
        self.family = []

    def tally(self, rank):
        path = Path(f"{self.name}.tally{rank}")
        return path.stat().st_size if path.exists() else 0

    def verify(self, steps, **options):
        return distdebug.verify("train.py", self.nproc, args=[self.name], steps=steps, out=self.name, **options)

    def launch(self, **options):
        if self.way == "verify":
            return Verification(self, **options)
        if self.way == "launch":
            return distdebug.launch("train.py", self.nproc, args=[self.name], out=self.name, **options)
        arguments = (self.name, self.nproc, free_port())
        if self.way == "spawn":
            return distdebug.spawn(as_rank, arguments, self.nproc, out=self.name, **options)
        return distdebug.watch([sys.executable, "-c", SPAWNER, *arguments], env=ENVIRONMENT, out=self.name, **options)

    def train_for_a_while(self, launcher=None):
        eventually(lambda: all(map(self.tally, range(self.nproc))))
        time.sleep(self.delay)
        self.family = (launcher or psutil.Process()).children(recursive=True)

    def training(self):
        """Returns the victim's process."""
        self.train_for_a_while()
        return psutil.Process(int(os.readlink(f"{self.name}.pid{self.victim}")))

    def reference(self):
        """Returns the process that verify compares the job with."""
        eventually(Path(f"{self.name}.alone.tally0").exists)
        time.sleep(self.delay)
        self.family = psutil.Process().children(recursive=True)
        return psutil.Process(int(os.readlink(f"{self.name}.alone.pid0")))

    def blames_the_victim(self, job, *rules):
        for report in (job.wait(PATIENCE), distdebug.load(self.name).report()):
            errors = [finding for finding in report.findings if finding.severity == "error"]
            assert [(each.rule in rules, each.ranks) for each in errors] == [(True, [self.victim])], report

    def works_again(self, job):
        report = job.interrupt()
        assert report.status == "interrupted", report
        report = job.run(SUM, timeout=PATIENCE)
        assert report.results == dict.fromkeys(range(self.nproc), self.nproc), report

    def check_recording(self):
        job = distdebug.load(self.name)
        assert "damaged" not in repr(job) and job.report().status != "running", job
        assert not Path(self.name, "verify").exists(), "verify left its tensors behind"
        for rank in range(self.nproc):
            lines = [line for line in job.logs(rank).splitlines() if line.startswith("line ")][: self.tally(rank)]
            assert lines == [f"line {n}" for n in range(self.tally(rank))], f"rank {rank} lost a line"


def rank_killed(run):
    with run.launch() as job:
        run.training().send_signal(run.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV]))
        run.blames_the_victim(job, "signal")


def rank_stopped(run):
    with run.launch(hang_timeout=2) as job:
        run.training().suspend()
        run.blames_the_victim(job, "stuck")


def worker_killed(run):
    with run.launch() as job:
        run.training().children()[0].kill()
        run.blames_the_victim(job, "worker-died")


def kernel_killed(run):
    with tempfile.TemporaryDirectory() as temporary:
        env = os.environ | ENVIRONMENT | {"TMPDIR": temporary}
        with subprocess.Popen([sys.executable, "-c", KERNEL, str(run.seed), run.way], env=env) as kernel:
            try:
                run.train_for_a_while(psutil.Process(kernel.pid))
            finally:
                kernel.kill()
        eventually(lambda: not any(map(is_alive, run.family)))
        # A watched command's own processes are killed too, and leave what they would leave under any launcher.
        ours = "distdebug-" if run.way == "watch" else ("distdebug-", "pymp-")
        left = [name for name in os.listdir(temporary) if name.startswith(ours)]
        assert not left, left
    report = distdebug.load(run.name).report()
    assert "The launcher died" in str(report) and all(each.severity != "error" for each in report.findings), report


def rank_killed_with_no_room(run):
    """The ranks can write no more events, as on a full disk, and then one of them dies."""
    with run.launch() as job:
        victim = run.training()
        job.eval(NO_ROOM, timeout=PATIENCE)
        time.sleep(run.delay)
        victim.kill()
        run.blames_the_victim(job, "signal")


def interrupted_starting(run):
    with run.launch() as job:
        time.sleep(run.delay)
        if run.way == "watch":  # a command whose ranks are not all there is ended
            assert job.interrupt().status == "interrupted"
        else:
            run.works_again(job)


def interrupted_training(run):
    with run.launch() as job:
        run.training()
        run.works_again(job)


def interrupted_recovering(run):
    """The stop button is pressed a second time, while the first interrupt is at work."""
    with run.launch() as job:
        run.training()
        again = threading.Timer(run.delay / 4, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        with suppress(KeyboardInterrupt):
            again.start()
            job.interrupt()
            again.join()
            time.sleep(PATIENCE)
        run.works_again(job)


def reference_killed(run):
    with Verification(run, steps=3) as verification:
        run.reference().kill()
        report = verification.wait(PATIENCE)
    assert [each.rule for each in report.findings] == ["cannot-verify"] and "SIGKILL" in str(report), report


def interrupted_verifying(run):
    """The stop button is pressed while the job trains, or while the reference does."""
    is_late = run.random.random() < 0.5

    def press():
        try:
            run.reference() if is_late else run.training()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with suppress(KeyboardInterrupt):
        threading.Thread(target=press).start()
        raise AssertionError(f"verify was not interrupted: {run.verify(3 if is_late else 1000)}")


FAULTS = [rank_killed, worker_killed, interrupted_starting, interrupted_training, interrupted_recovering] * 3
FAULTS += [rank_stopped, rank_stopped, kernel_killed, rank_killed_with_no_room]
VERIFY_FAULTS = [rank_killed, worker_killed, reference_killed, interrupted_verifying, interrupted_verifying] * 2
VERIFY_FAULTS += [rank_stopped, kernel_killed]


def holdings():
    gc.collect()
    process = psutil.Process()
    children = {child for child in process.children(recursive=True) if is_alive(child)}
    ports = [connection for each in (process, *children) for connection in each.net_connections("tcp")]
    return children, len(ports), process.num_fds()


def stress(seed, fault=None, way="launch"):
    Path("train.py").write_text(SCRIPT)
    distdebug.launch(int, 2).wait()  # the fork servers stay, and are no leak
    if way in ("spawn", "verify"):  # these use servers with no OMP_NUM_THREADS
        distdebug.spawn(int, nprocs=2).wait()
    before, run = holdings(), Run(seed, way)
    fault = fault or run.random.choice(VERIFY_FAULTS if way == "verify" else FAULTS)
    fault(run)

    def survivors():
        return [process for process in run.family if process not in before[0] and is_alive(process)]

    eventually(lambda: holdings() == before and not survivors(), lambda: f"{before=} {holdings()=} {survivors()=}")
    run.check_recording()
    return fault.__name__


def main(runs=500, first=0, *ways):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    passed, failed, ways = Counter(), [], ways or WAYS
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed in range(first, first + runs):
            way = ways[seed % len(ways)]
            try:
                passed[f"{way}: {stress(seed, way=way)}"] += 1
            except Exception:
                failed.append(seed)
                print(f"Seed {seed} failed under {way}:\n{traceback.format_exc()}", flush=True)
    print(
        f"{passed.total()} of {runs} runs passed in {time.monotonic() - began:.0f} s: {dict(sorted(passed.items()))}."
    )
    print(f"Failed seeds: {failed or 'none'}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
