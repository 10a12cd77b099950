"""Observers inside a rank. They record what the job does and hold all use of torch's private API."""
