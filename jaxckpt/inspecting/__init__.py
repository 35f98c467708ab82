"""Describes a checkpoint without reading its arrays."""
