"""What `distdebug run` makes of torchrun's flags."""

import ast
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

from distdebug.cli import main


@pytest.fixture
def run(monkeypatch):
    """Returns a function that gives the options and the quiet ranks that some flags lead to, or else the error."""
    Path("train.py").touch()
    started = []
    monkeypatch.setattr("distdebug.cli.run.LiveSession", lambda options, *_: options)
    monkeypatch.setattr("distdebug.cli.run.follow", lambda start, *_, quiet: started.append((start(), quiet)))

    def run(flags):
        result = CliRunner().invoke(main, ["run", *flags.split(), "train.py"], catch_exceptions=False)
        assert result.exit_code == (0 if started else 2)
        return started.pop() if started else result.output

    return run


def test_every_flag_of_the_installed_torchrun_is_known(run):
    tree = ast.parse((Path(find_spec("torch").origin).parent / "distributed" / "run.py").read_text())
    calls = [it for it in ast.walk(tree) if isinstance(it, ast.Call) and getattr(it.func, "attr", "") == "add_argument"]
    flags = [arg.value for call in calls for arg in call.args if arg.value.startswith("-")]
    assert len(flags) > 30 and [flag for flag in flags if "No such option" in str(run(f"{flag} 1"))] == []


@pytest.mark.parametrize(
    "flags",
    [
        "--nproc 3",
        "--nproc_per_node=3 --nnodes=1 --node_rank=0 --master_addr=localhost --max_restarts 0 --tee 3",
        "--nproc-per=3 --nnode 1:1 --rdzv_backend=c10d --rdzv-endpoint=localhost:0 --rdzv_conf=timeout=9 -t=3 -r3",
        f"-n3 --master-addr={socket.gethostname()} --monitor_interval=5 --start_method=fork --run-path --use_env",
        "--nproc_per_node 3 --standalone --rdzv-backend=etcd --master-port=1",
    ],
)
def test_flags_that_one_node_meets_anyway(run, flags):
    assert run(flags) == run("-n 3")


@pytest.mark.parametrize(("typed", "given"), [("-- -a", ["-a"]), ("a -- b", ["a", "--", "b"]), ("-- --", ["--"])])
def test_the_script_gets_the_arguments_that_torchrun_would_give_it(run, monkeypatch, typed, given):
    monkeypatch.setattr("distdebug.cli.run.LiveSession", lambda _options, target, _name: target)
    target, _ = run(f"train.py {typed}")
    assert list(target.args) == [*given, "train.py"]


def test_flags_that_change_the_job(run):
    options, _ = run("--rdzv_id=7 --role trainer --log_dir logs --start_m spawn")
    assert dict(options.env) == {"TORCHELASTIC_RUN_ID": "7", "ROLE_NAME": "trainer"}
    assert options.out.startswith("logs/7_") and options.start_method == "spawn"
    assert run("-n 4 --local_ranks_filter=0,1,2 -r 3 --tee 0:3,2:3,3:3")[1] == {1, 3}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((it, "distdebug record") for it in ("--nnodes=2", "--nnodes 1:4", "--node_rank=1", "-r 1")),
        *((it, "distdebug record") for it in ("--master_addr=node7.invalid", "--signals-to-handle=SIGUSR1")),
        *((it, "distdebug watch") for it in ("--max-restarts=3", "--no_python", "--rdzv_backend=etcd", "--virtual")),
        ("--master=1", "No such option"),
        ("--tee=yes", "0 to 3"),
        ("--local-ranks-filter=a", "such as 0,1"),
        ("--log-dir=a --out=b", "give one"),
    ],
)
def test_what_run_cannot_do_is_refused(run, flags, words):
    assert words in run(flags)


def test_the_variables_that_a_cluster_sets_for_torchrun_do_not_stop_a_local_run(run, monkeypatch):
    expected = run("")
    monkeypatch.setenv("PET_NNODES", "2")
    assert run("") == expected


def test_a_port_that_is_taken_is_refused(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in run(f"--master_port={taken.getsockname()[1]}")
