"""Notebook panels over the views. The data stays in Python, and the page asks for the slice that it shows."""
