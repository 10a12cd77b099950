"""Jobs that are known only from Flight Recorder's dumps."""

import pickle
from pathlib import Path

import pytest
from helpers import check, eventually

import distdebug


@pytest.mark.parametrize(
    "data",
    [b"", b"junk", b'{"version": 1}', b"{" + b'"a":{' * 100_000, b"})" + b"\x85" * 2_000_000 + b"Ns."],
    ids=range(5),
)
def test_what_is_not_a_dump_is_refused_by_name(data):
    Path("trace_0").write_bytes(data)
    with pytest.raises(distdebug.UsageError, match=r"trace_0 .* cannot be read"):
        distdebug.load("trace_0")


def test_dumps_of_a_hung_job(cluster):
    body = """
        import pickle, threading
        from torch._C import _distributed_c10d as c10d
        def dump():
            while len(pickle.loads(c10d._dump_fr_trace())["entries"]) < 2: time.sleep(0.05)
            for folder, data in (("pickles", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json())):
                os.makedirs(folder, exist_ok=True)
                with open(f"{folder}/trace_{rank}", "wb") as file: file.write(data)
            open(f"dumped{rank}", "w")
        threading.Thread(target=dump).start()
        dist.all_reduce(torch.ones(3))
        if rank == 1:
            dist.all_reduce(torch.ones(2, 2))  # here
        dist.barrier()
    """
    cluster(body, 3, command=["train.py"], TORCH_FR_BUFFER_SIZE="100")
    eventually(lambda: len(list(Path().glob("dumped*"))) == 3, timeout=90)
    Path("train.py").unlink()  # dumps come from another machine
    check(distdebug.load("pickles").report(), "hung", "different-op", [1], "all_reduce #2 float32[2,2]", "train.py:19")
    assert distdebug.load("json/trace_0").report().findings[0].ranks == [1]

    dump = pickle.loads(Path("pickles/trace_1").read_bytes())
    done = dump["entries"][0]
    Path("counts").mkdir()
    entries = [{**done, "collective_seq_id": n} for n in (1, 2, 3)]
    for rank in range(3):
        Path(f"counts/trace_{rank}").write_bytes(pickle.dumps({**dump, "entries": entries}))
    assert str(distdebug.load("counts").report()).startswith("These dumps prove no hang")
    Path("counts/trace_1").write_bytes(pickle.dumps({**dump, "entries": [done]}))  # as after two buckets timed out
    (finding,) = distdebug.load("counts").report().findings
    assert (finding.rule, finding.severity, finding.ranks) == ("behind", "warning", [1])
    Path("pickles/trace_1").write_bytes(pickle.dumps({**dump, "entries": dump["entries"][:1]}))
    (finding,) = distdebug.load("pickles").report().findings
    assert (finding.rule, finding.ranks) == ("behind", [1])
    Path("pickles/trace_1").write_bytes(b"cos\nsystem\n(S'touch ran'\ntR.")
    report = distdebug.load("pickles").report()
    assert "trace_1 cannot be read: it asks for os.system" in report.notes[0] and "no record of rank 1" in str(report)
    assert report.findings == [] and not Path("ran").exists()
