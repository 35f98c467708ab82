"""Reads a checkpoint with neither jaxckpt nor JAX, by following docs/format.md.

    python examples/read_checkpoint.py runs/gpt/400

It checks every checksum. It leaves out the limits, so use it only on checkpoints that you trust.
"""

import sys
from pathlib import Path

import google_crc32c
import ml_dtypes
import msgpack
import numcodecs
import numpy as np

BLOCK = 1_048_576
COLUMNS = {"file": "<u4", "offset": "<u8", "length": "<u4", "crc32c": "<u4"}
FEATURES = {"blosc", "slim"}
DECODERS = {None: bytes, "blosc": numcodecs.Blosc().decode, "zstd": numcodecs.Zstd().decode}


def read_checkpoint(folder):
    """Every leaf by its path. Values that belong to a class stay as the manifest has them."""
    data = (Path(folder) / "manifest.msgpack").read_bytes()
    if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("The manifest is damaged.")
    manifest = msgpack.unpackb(data)
    if manifest["format"] != "jaxckpt" or manifest["version"] != 1 or set(manifest["requires"]) - FEATURES:
        raise ValueError("This is not a jaxckpt checkpoint of version 1, or it needs a later reader.")
    arrays = list(read_arrays(Path(folder) / f"data-{manifest['attempt']}", manifest))
    found = list(leaves(manifest["tree"], []))
    paths, result = {path for path, _ in found}, {}
    for path, node in found:
        name, n = path, 1
        while name in result or (n > 1 and name in paths):
            n += 1
            name = f"{path}#{n}"
        result[name] = arrays[node["array"]] if "array" in node else scalar(node["value"])
    return result


def read_arrays(folder, manifest):
    table = {name: np.frombuffer(manifest["chunks"][name], dtype).tolist() for name, dtype in COLUMNS.items()}
    rows, checksums = zip(table["file"], table["offset"], table["length"]), iter(table["crc32c"])
    for entry in manifest["arrays"]:
        dtype = np.dtype(getattr(ml_dtypes, entry["dtype"], entry["dtype"]))
        array, chunk_shape = np.empty(entry["shape"], dtype), entry["chunk_shape"]
        for cell in np.ndindex(*[-(-n // extent) for n, extent in zip(array.shape, chunk_shape)]):
            file, offset, length = next(rows)
            if file:
                path = folder / "packs" / manifest["packs"][file - 1]["name"]
            else:
                path = folder / "arrays" / entry["zarr"] / ".".join(["c", *map(str, cell)])
            with open(path, "rb") as stream:
                stream.seek(offset)
                stored = stream.read(length)
            for start in range(0, length, BLOCK):
                if google_crc32c.value(stored[start : start + BLOCK]) != next(checksums):
                    raise ValueError(f"{path} is damaged.")
            raw = DECODERS[manifest.get("compression")](stored)
            part = array[(*[slice(i * n, (i + 1) * n) for i, n in zip(cell, chunk_shape)], ...)]
            part[...] = np.frombuffer(raw, dtype).reshape(chunk_shape)[(*map(slice, part.shape), ...)]
        yield array


def leaves(node, texts):
    if "children" not in node:
        if "array" in node or node["value"] is not None:
            yield "/".join(texts), node
    elif node["kind"] in ("box", "variable", "registered"):
        yield from leaves(node["children"][0], texts)
    else:
        for key, child in zip(node.get("keys", range(len(node["children"]))), node["children"]):
            yield from leaves(child, [*texts, key_text(key)])


def scalar(value):
    match value:
        case {"type": "int", "bytes": data}:
            return int.from_bytes(data, "big", signed=True)
        case {"type": "str", "bytes": data}:
            return data.decode("utf-8", "surrogatepass")
        case {"type": "complex", "real": real, "imag": imag}:
            return complex(real, imag)
    return value


def key_text(key):
    match scalar(key):
        case {"type": "tuple", "items": items}:
            return "/".join(map(key_text, items))
        case {"type": "enum" | "dtype", "name": text} | {"type": "path", "text": text} | str(text):
            return scalar(text)
        case int(number) if number.bit_length() > 1024:
            return hex(number)
        case other:
            return repr(other)


if __name__ == "__main__":
    for path, leaf in read_checkpoint(sys.argv[1]).items():
        print(ascii(path), f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) else ascii(leaf))
