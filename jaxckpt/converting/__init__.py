"""`convert`: from any format that jaxckpt reads to any that it writes, a piece at a time."""
