"""A recording as one file to pass on. Everything is made from a scrubbed copy, so nothing else can leak in."""
