"""The timeline of real jobs."""

from helpers import check, eventually, ok

import distdebug
from distdebug.recording.phase_totals import SUMMED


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
            assert [s.kind for s in lane if s.kind not in ("wait", "span")] == [*SUMMED[:4]] * 3
            assert [(s.text.split()[0], s.depth) for s in lane if s.kind == "span"] == [("epoch", 0), ("validation", 1)]
            assert all(s.text.endswith("model(batch).sum().backward()") for s in lane if s.kind == "backward")
        waits = [s.text for lane in timeline._window.lanes for s in lane if s.kind == "wait"]
        assert any("float32[256] (1.0 KiB)" in text and "dist.all_reduce(" in text for text in waits)
        assert "Span 'validation'" in str(timeline)


def test_out_of_memory_shows_what_held_it_and_the_timeline_has_the_simulated_gpu(cells):
    job = cells(1, simulate_gpus=1, simulate_gpu_memory="16MiB")
    report = job.run("model, kept = nn.Linear(256, 256).cuda(), []\nwhile True: kept.append(model(model.weight))")
    finding = check(report, "failed", "out-of-memory", [0], "with their graphs", "parameters of `model`")
    assert finding.hint.startswith("keep less in `kept`")
    assert "Simulated GPU memory: up to" in str(job.timeline())
    finding = check(job.run("torch.empty(2**40, device='cuda')"), "failed", "out-of-memory", [0], "asked for at once")
    assert "kept" not in finding.hint
