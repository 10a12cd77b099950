"""The timeline of real jobs."""

import pytest
from helpers import check, eventually, ok

import distdebug
from distdebug.recording.phase_totals import SUMMED

WITHOUT_EXACT_PEAKS = """
from distdebug.probes import suite
from distdebug.probes.devices.peaks import MemoryPeaks
suite.contexts[0].get(MemoryPeaks).take_exact_peak = lambda index: 0
"""


def test_a_real_job_shows_its_phases_spans_and_waits_with_the_users_lines(script):
    job = script("""
        import distdebug
        model = DDP(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        @distdebug.span("validation")
        def validate():
            dist.all_reduce(torch.ones(256))
        with distdebug.span("epoch"):
            for batch in DataLoader(torch.ones(3, 2)):
                model(batch).sum().backward()
                optimizer.step()
            while not os.path.exists("go"):
                time.sleep(0.02)
            validate()
    """)
    eventually(lambda: "RAM of each rank: up to" in str(job.timeline()))
    open("go", "w").close()
    ok(job.wait())
    for timeline in (job.timeline(), distdebug.load(job.path).timeline()):
        for lane in timeline._window.lanes:
            assert [s.kind for s in lane if s.kind not in ("wait", "other", "span")] == [*SUMMED[:4]] * 3
            assert [(s.text.split()[0], s.depth) for s in lane if s.kind == "span"] == [("epoch", 0), ("validation", 1)]
            assert all(s.text.endswith("model(batch).sum().backward()") for s in lane if s.kind == "backward")
        waits = [s.text for lane in timeline._window.lanes for s in lane if s.kind == "wait"]
        assert any("float32[256] (1.0 KiB)" in text and "dist.all_reduce(" in text for text in waits)
        assert "Span 'validation'" in str(timeline)


@pytest.mark.slow
def test_two_slow_ranks_are_named_with_their_lines_while_they_run(script):
    body = """
        stop = torch.zeros(1)
        while not stop:
            if rank > 0:
                time.sleep(0.3)
            stop += os.path.exists("stop")
            dist.all_reduce(stop)
    """
    job = script(body, 3)
    eventually(
        lambda: [(it.ranks, "time.sleep" in it.evidence) for it in job.report().findings] == [([1, 2], True)], 90
    )
    assert any(s.kind == "other" and "time.sleep" in s.text for s in job.timeline()._window.lanes[1])


@pytest.mark.parametrize("exact", [True, False], ids=["simulated", "with only what real GPUs show"])
def test_memory_peaks_are_drawn_and_the_programs_own_statistics_stay(cells, exact):
    job = cells(1, simulate_gpus=1)

    def drawn():
        return [value for _, value in job.timeline()._window.tracks[0].series[0].points]

    if not exact:
        ok(job.run(WITHOUT_EXACT_PEAKS))
    ok(job.run("def spike(mib): torch.empty(mib * 2**18, device='cuda')\nspike(40)"))
    assert (max(drawn()), drawn()[-1]) == (40, 0)
    assert ok(job.run("spike(30); torch.cuda.max_memory_allocated() / 2**20")) == {0: 40}
    assert (30 in drawn()) or not exact
    assert ok(job.run("spike(50); torch.cuda.reset_peak_memory_stats(); torch.cuda.max_memory_allocated()")) == {0: 0}
    assert max(drawn()) == 50


def test_out_of_memory_shows_what_held_it_and_the_timeline_has_the_simulated_gpu(cells):
    job = cells(1, simulate_gpus=1, simulate_gpu_memory="16MiB")
    report = job.run("model, kept = nn.Linear(256, 256).cuda(), []\nwhile True: kept.append(model(model.weight))")
    finding = check(report, "failed", "out-of-memory", [0], "with their graphs", "parameters of `model`")
    assert finding.hint.startswith("keep less in `kept`")
    assert "Simulated GPU memory: up to" in str(job.timeline())
    finding = check(job.run("torch.empty(2**40, device='cuda')"), "failed", "out-of-memory", [0], "asked for at once")
    assert "kept" not in finding.hint
