"""Pytrees to and from their descriptions, and matching a description with `like`."""
