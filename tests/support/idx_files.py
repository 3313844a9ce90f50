"""Small data sets in the IDX format."""

import gzip
import struct

import numpy as np


def idx_bytes(array, shape=None):
    """`shape` is what the header says, if not the truth."""
    shape = shape or array.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + array.astype(np.uint8).tobytes()


def write_split(folder, prefix, count, *, size=(4, 6), classes=3, suffix="", joint="-"):
    """Random images and their labels, which are returned too."""
    pixels, labels = np.random.default_rng(count).integers(0, 256, (count, *size)), np.arange(count) % classes
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in ((f"images{joint}idx3", pixels), (f"labels{joint}idx1", labels)):
        content = idx_bytes(array)
        (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return pixels, labels
