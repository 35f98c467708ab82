"""Pure geometry: chunk grids, who writes what, and which bytes go where. No devices, no I/O."""
