"""Shared reads: one process reads each chunk, and all-reduces carry it to the others that need it.

Each process lists its `needs`. In a `session` they agree on the `routes`, which the `exchange` then follows.
"""
