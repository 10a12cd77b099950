"""Helpers for text: English phrases and tables, and questions about the user's source code."""
