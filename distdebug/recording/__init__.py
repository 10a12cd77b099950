"""The facts of a run on disk: typed events, logs, and their writer and reader."""
