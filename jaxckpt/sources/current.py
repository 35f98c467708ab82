"""The earlier home of these names."""

from jaxckpt.sources.detect import locate, read_store

__all__ = ["locate", "read_store"]
