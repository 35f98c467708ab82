"""The stored format: manifest, tree nodes, dtypes, logical specs and Zarr metadata. No JAX, no I/O."""
