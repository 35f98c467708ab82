"""`open_zarr`: a checkpoint seen as a Zarr group."""
