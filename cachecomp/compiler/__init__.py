"""Builds caches, in five steps with frozen results: scan, probe, plan, execute and commit. `build.py` runs them."""
