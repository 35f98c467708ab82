"""The save pipeline: survey the tree, snapshot its shards, write them, and commit."""
