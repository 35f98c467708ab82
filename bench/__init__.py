"""Measures jaxckpt beside other checkpointers. `python -m bench --help` lists the options."""
