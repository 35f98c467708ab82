"""The load pipeline: match, place, read, and build the tree."""
