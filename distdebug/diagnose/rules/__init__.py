"""The rules, in files by subject. Every file here is imported, and `registry.py` says how to declare a rule."""
