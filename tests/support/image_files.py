"""Small data sets as class folders and in CIFAR's formats, and tasks made from them."""

import re
import struct

import numpy as np
from PIL import Image

from regrow.tasks.recipes import resolve
from regrow.tasks.registry import spec_of

QUIET = {"log.level": "warning", "log.progress": False, "compute.threads": 1}


def task_on(path, files=None, *, data=None, **settings):
    recipe = {"task": "image", "data": {"path": path, **(data or {})}, **settings}
    return spec_of("image").make(resolve(recipe).config, files or {})


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_classes(folder, counts, size=(8, 8)):
    """`counts` is the number of PNG files by class. A class is noise that is brighter by its first letter.

    A folder that is named for validation gets other images than any other.
    """
    apart = [1] if re.fullmatch(r"(seg_)?(val|valid|validation|test|test_set)", folder.name.lower()) else []
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = noise(*size, 3, seed=[number, *name.encode(), *apart]) // 4 + ord(name[0]) % 4 * 60
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def python2_pickle(fields):
    """A dict of lists and arrays, in the opcodes that Python 2 and its NumPy wrote for CIFAR."""

    def dump(value):
        if isinstance(value, str):
            return b"U" + bytes([len(value)]) + value.encode() + b"q\x01"
        if isinstance(value, int):
            return b"K" + bytes([value])
        if isinstance(value, list):
            return b"]q\x02(" + b"".join(map(dump, value)) + b"e"
        return (
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
            + struct.pack("<cHcH", b"M", value.shape[0], b"M", value.shape[1])
            + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
            + struct.pack("<I", value.size)
            + value.tobytes()
            + b"tb"
        )

    return b"\x80\x02}q\x01(" + b"".join(dump(key) + dump(value) for key, value in fields.items()) + b"u."


def write_cifar(folder, classes, dump=None):
    """The binary format, or the Python one if there is a `dump`. Returns each split's pixels and labels."""
    folder.mkdir(parents=True)
    names, fine = [f"class{index}" for index in range(classes)], "fine_" * (classes == 100)
    files = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    pixels = noise(len(files), 4, 3, 32, 32)
    labels = np.array([[classes - 1, 0, 3, number % (len(files) - 1)] for number in range(len(files))], np.uint8)
    for file, rows, own in zip(files, pixels.reshape(len(files), 4, -1), labels, strict=True):
        coarse = [own // 5] if fine else []
        if dump:
            fields = {"filenames": ["a.png"] * 4, f"{fine}labels": own.tolist(), "data": rows, "batch_label": file}
            (folder / file).write_bytes(dump(fields | ({"coarse_labels": coarse[0].tolist()} if fine else {})))
        else:
            (folder / f"{file}.bin").write_bytes(np.column_stack([*coarse, own, rows]).tobytes())
    if dump:
        (folder / ("meta" if fine else "batches.meta")).write_bytes(dump({f"{fine}label_names": names, "num_vis": 3}))
    else:
        (folder / ("fine_label_names.txt" if fine else "batches.meta.txt")).write_text("\n".join(names) + "\n\n")
    return (np.concatenate(pixels[:-1]), np.concatenate(labels[:-1])), (pixels[-1], labels[-1])
