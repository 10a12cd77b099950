"""A difference from torchrun that could hide a bug is either gone, or noted when it applies."""

import socket
from pathlib import Path

import pytest
from helpers import PRELUDE, ok

import distdebug
from distdebug.probes.c10d.rendezvous import is_local


def hashes(nproc, seed):
    results = ok(distdebug.launch(hash, nproc, args=("text",), env={"PYTHONHASHSEED": seed}).wait())
    return [results[rank] for rank in range(nproc)]


def notes(job):
    ok(report := job.wait())
    return report.notes


def test_ranks_differ_in_their_hash_seeds_along_both_dimensions_of_a_mesh(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = (ok(distdebug.launch(hash, 4, args=("text",)).wait()) for _ in range(2))
    assert first[0] != first[1] and first[0] != first[2] and first[3] not in (first[1], first[2])
    assert second[0] != first[0]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "different"), [("7", 1), ("random", 2)])
def test_pythonhashseed_decides(seed, different):
    assert len(set(hashes(2, seed))) == different


@pytest.mark.parametrize(
    ("body", "noted"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '3'\nimport torch", True),
        ("os.environ['OMP_NUM_THREADS'] = os.environ['OMP_NUM_THREADS']\nimport torch", False),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['TORCH_HOME'] = ''\nimport torch", False),
        ("from torch import nn\nos.environ['OMP_NUM_THREADS'] = '3'", False),
    ],
)
def test_a_variable_is_noted_only_if_torchrun_would_have_honoured_it(script, body, noted):
    assert ["OMP_NUM_THREADS" in note for note in notes(script(body, prelude="import os\n"))] == [True] * noted


@pytest.mark.parametrize(("port", "noted"), [("29500 + rank", True), ("29500", False)])
def test_ports_are_noted_only_if_they_differ(script, port, noted):
    body = f"""
        for first in (True, False):
            os.environ["MASTER_PORT"] = str(29400 if first else {port})
            dist.init_process_group("gloo")
            dist.destroy_process_group()
    """
    assert ["different ports" in note for note in notes(script(body, 3, prelude=PRELUDE))] == [True] * noted


def test_this_machines_names_are_told_from_others():
    assert all(map(is_local, ["localhost", "127.0.1.1", "0.0.0.0", socket.gethostname()]))
    assert not any(map(is_local, ["head-node.invalid", "192.0.2.1"]))


@pytest.mark.parametrize(
    ("first", "noted"), [("", True), ("if folder not in sys.path: sys.path.append(folder)", False)]
)
def test_an_import_is_noted_only_if_it_needs_the_callers_path(script, monkeypatch, first, noted):
    Path("lib").mkdir()
    Path("lib/settings.py").touch()
    monkeypatch.syspath_prepend(Path("lib").absolute())
    job = script(f"folder = os.path.abspath('lib')\n{first}\nimport settings", prelude=PRELUDE)
    assert ["`settings`" in note for note in notes(job)] == [True] * noted
