"""Reads Orbax checkpoints, from release 0.2 on, with no Orbax installed."""
