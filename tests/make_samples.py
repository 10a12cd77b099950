"""Adds sample recordings to tests/samples, made by whichever distdebug is importable.

    python tests/make_samples.py [--out FOLDER] [NAME ...]

Each sample is named after the format that it has, and gets a file beside it with what this distdebug says of it.
Files that exist are left alone. To sample an older release, put its checkout on PYTHONPATH.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

sys.path += [str(Path(__file__).parent / "support"), str(Path(__file__).parents[1] / "benchmarks")]

from harness import TORCHRUN, free_port
from helpers import CUDA, FSDP, PRELUDE, eventually
from samples import SAMPLES, expected_path, sample_paths, summary

import distdebug
from distdebug.recording.folder import FORMAT

GLOO = PRELUDE + "dist.init_process_group('gloo')\n"
TRAINING = """\
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
data, x = torch.rand(8, 2), torch.rand(4, 2) + rank
def sgd(module): return torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
def step(optimizer, output): optimizer.zero_grad(); output.sum().backward(); optimizer.step()
"""
UNEVEN = """
    import distdebug
    model = DDP(nn.Sequential(net, nn.BatchNorm1d(2)))
    optimizer = sgd(model)
    with distdebug.span("epoch"):
        for batch in DataLoader(torch.rand(4 + 2 * (rank == 1), 2) + rank, 2):
            step(optimizer, model(batch))
    dist.barrier()
"""
TWO_GPUS = {"prelude": CUDA, "simulate_gpus": 2}

SCRIPTS = {
    "hang": (UNEVEN, {"nproc": 3}),
    "wait-cycle": ("dist.send(x, 1 - rank, tag=3)\ndist.recv(x, 1 - rank, tag=3)", {}),
    "crash": (
        """
        def load(shard):
            try: return {0: x}[shard]
            except KeyError as error: raise ValueError("no such shard") from error
        dist.all_reduce(load(rank))
        """,
        {},
    ),
    "cleanup": ("try:\n    assert rank == 0, 'bad shard'\n    dist.all_reduce(x)\nfinally:\n    dist.barrier()", {}),
    "exit": ("if rank == 1:\n    os._exit(3)\ndist.barrier()", {}),
    "killed": ("dist.barrier()\nif rank == 1:\n    os.kill(os.getpid(), 9)\ndist.barrier()", {}),
    "unused-parameters": (
        "net.spare = nn.Parameter(torch.ones(2))\nmodel = DDP(net)\nfor _ in range(2):\n    model(x).sum().backward()",
        {},
    ),
    "swallowed-exception": (
        """
        model = DDP(net)
        try:
            model(x[:, :1] if rank == 1 else x).sum().backward()
        except RuntimeError:
            pass
        dist.barrier()
        """,
        {},
    ),
    "unpicklable": (
        """
        dataset = torch.utils.data.TensorDataset(data)
        dataset.transform = lambda row: row / 255
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
        """,
        {},
    ),
    "stuck": ("while rank == 1:\n    time.sleep(0.1)\ndist.barrier()", {"hang_timeout": 2}),
    "erased-log": ("for _ in range(2000): print('erased')\nos.system('echo kept > /dev/stderr')\nprint('!')", {}),
    "caught-timeout": (
        """
        import datetime
        if rank == 0:
            try: dist.irecv(x, 1).wait(datetime.timedelta(seconds=2))
            except RuntimeError: pass
        """,
        {},
    ),
    "objects": (
        """
        dist.all_gather_object([None] * world, "x" * rank)
        dist.broadcast_object_list([rank], 1)
        dist.all_to_all_single(torch.empty(3), torch.ones(2 * (rank + 1)), [1, 2], [rank + 1] * 2)
        dist.send(x, 0) if rank else dist.recv(x)
        for name, value in {name: torch.ones(1) for name in ["loss", "accuracy"][:: 1 - 2 * rank]}.items():
            dist.all_reduce(value)
        """,
        {},
    ),
    "libraries": (
        FSDP
        + textwrap.dedent("""
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.tensor import DTensor, Partial, Shard
        joined = DDP(nn.Linear(2, 2))
        with joined.join():
            for _ in range(1 + rank): joined(x).sum().backward()
        DTensor.from_local(torch.ones(2), mesh, [Partial()]).redistribute(mesh, [Shard(0)]).full_tensor() + 1
        torch.distributed.checkpoint.save({"x": data}, checkpoint_id="checkpoint")
        model = fsdp1(nn.Sequential(fsdp1(net[0]), fsdp1(net[1])))
        model(x).sum().backward()
        model.clip_grad_norm_(1.0)
        if rank == 0:
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        dist.barrier()
        """),
        {},
    ),
    "fsdp-state": (
        FSDP + "model = fsdp1(net)\nnet[0].register_forward_hook(lambda *_: model.clip_grad_norm_(1.0))\nmodel(x)",
        {},
    ),
    "sharded-parameter": (FSDP + "model = fsdp1(net)\nmodel.module[0](x)", {}),
    "drift": ("model = DDP(net)\nstep(sgd(model), model.module(x))", {}),
    "same-data": (
        "model = DDP(net)\noptimizer = sgd(model)\nfor batch in DataLoader(data, 2):\n"
        "    step(optimizer, model(batch))",
        {},
    ),
    "same-order": (
        """
        model = DDP(net)
        optimizer = sgd(model)
        loader = DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))
        for epoch in range(2):
            for batch in loader:
                step(optimizer, model(batch))
        """,
        {},
    ),
    "non-finite": ("model = DDP(net)\nstep(sgd(model), model(x).mul(1 - rank).sum() / (1 - rank))", {}),
    "stale-optimizer": (FSDP + "optimizer = sgd(net)\nmodel = fsdp1(net)\nstep(optimizer, model(x))", {}),
    "gpus": ("model = DDP(net.cuda())\nstep(sgd(model), model(x.cuda()))\nnet.to('cuda:0')\nmodel(x.cuda())", TWO_GPUS),
    "out-of-memory": (
        "history = [torch.ones(100_000, device='cuda') for _ in range(3)]",
        {**TWO_GPUS, "simulate_gpu_memory": "1MiB"},
    ),
    "pickled-tensor": (
        "box = [x.cuda()]\ndist.broadcast_object_list(box, 0)\nx.cuda() - box[0]",
        TWO_GPUS,
    ),
    "pickled-tensor-unused": ("box = [x.cuda()]\nnet.cuda()\ndist.broadcast_object_list(box, 0)", TWO_GPUS),
}


def launch(body, nproc=2, prelude=GLOO, **options):
    Path("train.py").write_text(prelude + TRAINING + textwrap.dedent(body) + "\n")
    job = distdebug.launch("train.py", nproc, **options)
    job.wait()
    return job


def fsdp_walk():
    body = "for layer in net: fsdp2(layer)\nmodel = fsdp2(net)\nstep(sgd(model), model(x))"
    job = launch(FSDP + body, pause_on="fsdp")
    job.step(3)
    job.step(ranks=1)
    job.until(unit="0", state="PRE_BACKWARD")
    return job


def cells():
    """A push, a wait that ends, and an interrupt that cannot free one rank."""
    job = distdebug.start(2)
    job.run(PRELUDE)
    job.push(seconds=1.5)
    job.run("time.sleep(seconds * rank); dist.barrier()")
    job.run("while rank:\n    try: print('in'); time.sleep(600)\n    except KeyboardInterrupt: pass", timeout=0)
    eventually(lambda: "in\n" in job.logs(1))
    job.interrupt()
    return job


def repro():
    job = launch("if rank == 0:\n    dist.all_reduce(x)\ndist.barrier()", 3)
    job.note("Only with logging on.", rank=0, finding=0, at=0.5)
    return job


def record(target):
    """The raw folder of a job under torchrun. One rank gets Ctrl-C while the other waits for it."""
    body = "model = DDP(net)\nstep(sgd(model), model(x))\nif rank == 1:\n    time.sleep(3)\n    raise KeyboardInterrupt"
    Path("train.py").write_text(GLOO + TRAINING + body + "\ndist.barrier()\n")
    _torchrun(target, lambda report: False)


def record_hang(target):
    """The raw folder of a job that hung under torchrun, and was then ended by SIGTERM."""
    Path("train.py").write_text(GLOO + TRAINING + textwrap.dedent(UNEVEN))
    _torchrun(target, lambda report: report.status == "hung")


def _torchrun(target, has_seen_enough):
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "API_TOKEN": "made-up-for-the-sample-0123"}
    options = ["--nproc-per-node=2", f"--master-port={free_port()}", "-m", "distdebug", "record", "--out", "out"]
    with subprocess.Popen([*TORCHRUN, *options, "train.py"], env=env, stderr=subprocess.DEVNULL) as agent:
        try:
            eventually(lambda: list(Path().glob("out/*/distdebug.json")), timeout=120)
            job = distdebug.load("out")
            eventually(lambda: agent.poll() is not None or has_seen_enough(job.report()), timeout=120)
        finally:
            agent.terminate()
    anonymize(job.path)
    shutil.copytree("out", target)


def watched():
    Path("train.py").write_text(GLOO + TRAINING + textwrap.dedent(UNEVEN))
    job = distdebug.watch([*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", "train.py"])
    job.wait(120)
    return job


def long(target):
    """A zip of the raw folder, since an export would join the segments and the summary of each rank."""
    body = "model = DDP(net)\noptimizer = sgd(model)\nfor batch in DataLoader(torch.rand(500 + rank, 2) + rank):\n"
    with launch(body + "    step(optimizer, model(batch))\ndist.barrier()", recording_limit="1MB") as job:
        pass
    anonymize(job.path)
    shutil.make_archive(target.with_suffix(""), "zip", job.path)


def anonymize(folder):
    """Replace this machine's name and paths in a recording."""
    places = {
        os.getcwd(): "/job",
        sysconfig.get_path("purelib"): "/site-packages",
        sysconfig.get_path("stdlib"): "/usr/lib/python3.11",
        sys.prefix: "/env",
        str(Path(distdebug.__file__).parents[1]): "/site-packages",
        str(Path(__file__).parents[1]): "/src",
    }
    for path in Path(folder).iterdir():
        if path.suffix == ".times":
            continue
        data = path.read_bytes()
        for place, name in places.items():
            padded = name.ljust(len(place), "_") if path.suffix == ".log" else name  # .times holds offsets into it
            data = data.replace(place.encode(), padded.encode())
        data = data.replace(f'"{socket.gethostname()}"'.encode(), b'"node0"')
        path.write_bytes(re.sub(rb'"node":"\w+"', b'"node":"00000000"', data))


def exported(start):
    def make(target):
        with start() as job:
            pass
        anonymize(job.path)
        distdebug.load(job.path).export(target)

    return make


MAKERS = {
    **{f"{name}.zip": exported(lambda it=it: launch(it[0], **it[1])) for name, it in SCRIPTS.items()},
    "fsdp-walk.zip": exported(fsdp_walk),
    "interrupted.zip": exported(cells),
    "watched.zip": exported(watched),
    "long.zip": long,
    "repro.ipynb": exported(repro),
    "record-interrupted": record,
    "record-hang": record_hang,
}


def write_expected(sample):
    """One finding, op, transition or tensor goes on each line, so that the file can be read and compared."""

    def text(value):
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    facts = summary(distdebug.load(sample))
    expected_path(sample).write_text("{\n" + ",\n".join(f' "{key}": {text(facts[key])}' for key in facts) + "\n}\n")
    print(sample.name, facts["status"], *(f"{it['rule']} {it['ranks']}" for it in facts["findings"]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=SAMPLES)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(MAKERS)}")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(exist_ok=True)
    print(f"Format {FORMAT}, from {distdebug.__file__}")
    for name in arguments.names or MAKERS:
        if not (target := out / f"format-{FORMAT}-{name}").exists():
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                MAKERS[name](target)
                os.chdir(out)
    for sample in sample_paths(out):
        if re.match(rf"format-{FORMAT}\b", sample.name) and not expected_path(sample).exists():
            write_expected(sample)


if __name__ == "__main__":
    main()
