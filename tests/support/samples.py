"""Finds the saved sample recordings, and says what distdebug makes of one. It uses only the public API."""

import json

from helpers import SAMPLES

_EXPECTED = ".expected.json"


def sample_paths(folder=SAMPLES):
    return sorted(path for path in folder.glob("format-*") if not path.name.endswith(_EXPECTED))


def expected_path(sample):
    """Return the file with the `summary` that the sample's own release gave."""
    return sample.with_name(sample.name + _EXPECTED)


def summary(job):
    """Return, as plain JSON, the parts of a recording's meaning that must not change between releases."""
    report = job.report().to_dict()
    facts = {
        "status": report["status"],
        "simulated_gpus": report["simulated_gpus"],
        "findings": [
            {key: finding[key] for key in ("rule", "family", "severity", "ranks", "locations")}
            for finding in report["findings"]
        ],
        "ops": _by_rank(job.collectives(), "seq op members shapes dtype root reduce peer purpose"),
        "transitions": _by_rank(job.fsdp().transitions, "model unit before after sharded bytes prefetched recomputed"),
        "placement": _by_rank(job.placement(), "model path role device dtype shape", lambda it: bool(it.problem)),
    }
    return json.loads(json.dumps(facts))


def _by_rank(items, fields, *computed):
    rows = (
        [item.rank, *(getattr(item, field) for field in fields.split()), *(each(item) for each in computed)]
        for item in items
    )
    return sorted(rows, key=lambda row: row[0])
