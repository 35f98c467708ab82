"""The host's threads and memory, and the limits on both."""
