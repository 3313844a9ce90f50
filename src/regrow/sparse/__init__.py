"""Sparse layers and their regrowth. This package needs only `base`, so it serves in any training loop."""
