"""Starts, watches, commands and ends the ranks of a job."""
