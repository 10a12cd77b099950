"""Probes for the training loop: its steps, and the checks for jobs that finish but are wrong."""
