"""One file for each communication backend. `c10d/backend.py` says what a backend provides."""
