"""Recordings and findings as data that displays itself, in text and in HTML."""
