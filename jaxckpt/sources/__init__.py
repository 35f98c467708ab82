"""One reader interface over every checkpoint format, and the detection that picks a reader."""
