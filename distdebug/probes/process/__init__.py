"""Probes for the rank's process: how it ends, and what it imports."""
