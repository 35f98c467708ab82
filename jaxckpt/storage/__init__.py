"""One byte-store interface over folders, buckets and servers, its engines, and the commit rule."""
