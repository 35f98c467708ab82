"""A training run as numbered steps: when to save, what to keep, and where to resume."""
