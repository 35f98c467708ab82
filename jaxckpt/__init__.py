"""Save and load JAX training state."""
