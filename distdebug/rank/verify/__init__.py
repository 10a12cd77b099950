"""A rank's side of `verify`. Unlike a probe, this code changes the job: see docs/silent.md."""
