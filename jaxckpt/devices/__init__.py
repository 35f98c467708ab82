"""Shardings, placement, host transfers and coordination between processes."""
