"""Writes Orbax trees and safetensors piece by piece, for the files that their libraries will not write."""

import json
import struct

import google_crc32c
import tensorstore as ts
import zstandard


def orbax_metadata(folder, names, **top):
    """The `_METADATA` of a flat dict of NumPy arrays."""
    entries = {
        repr((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in names
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": entries, **top}))


def orbax_array(folder, value, chunk, *, codec="zstd", zarr3=False, inner=None, database=None):
    """The tree `{"w": value}`, written by tensorstore. `database` is the configuration of an OCDBT one."""
    orbax_metadata(folder, ["w"], use_zarr3=zarr3, store_array_data_equal_to_fill_value=True)
    kvstore = {"driver": "file", "path": f"{folder}/w/"}
    if database is not None:
        kvstore = {"driver": "ocdbt", "base": f"file://{folder}/", "path": "w/", "config": database}
    if zarr3:
        codecs = [{"name": "bytes"}, *([{"name": codec}] if codec else [])]
        sharding = {"chunk_shape": inner or chunk, "codecs": codecs}
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
    else:
        metadata = {"chunks": chunk, "compressor": codec and {"id": codec}}
    spec = {
        "driver": "zarr3" if zarr3 else "zarr",
        "kvstore": kvstore,
        "metadata": metadata,
        "store_data_equal_to_fill_value": True,
        "context": {"file_io_sync": False},
    }
    ts.open(spec, create=True, dtype=value.dtype, shape=value.shape).result().write(value).result()
    return folder


def varint(*numbers):
    out = bytearray()
    for n in numbers:
        while n >= 0x80:
            out.append(n & 0x7F | 0x80)
            n >>= 7
        out.append(n)
    return bytes(out)


def ocdbt_seal(magic, body, compressed=False):
    body = b"\0" + (b"\1" + zstandard.compress(body) if compressed else b"\0" + body)
    data = bytes.fromhex(magic) + struct.pack("<Q", len(body) + 16) + body
    return data + struct.pack("<I", google_crc32c.value(data))


def ocdbt_body(data):
    return zstandard.ZstdDecompressor().stream_reader(data[14:-4]).read() if data[13] else data[14:-4]


def ocdbt_file_table(path):
    return varint(1, len(path), 0) + path


def ocdbt_database(folder, root, *, height=0, compressed=False, root_path=b"root"):
    """A database whose root node has the body `root`."""
    node = ocdbt_seal("0cdb20de", root, compressed)
    (folder / "root").write_bytes(node)
    config = bytes(16) + varint(0, 1024, 10**8, 4, 0)
    version = varint(1, 1, height, 0, 0, len(node), 1, 0, 0) + bytes(8)
    manifest = config + ocdbt_file_table(root_path) + version + varint(0)
    (folder / "manifest.ocdbt").write_bytes(ocdbt_seal("0cdb3a2a", manifest))


def ocdbt_leaf(file, spans):
    """The body of a leaf node that puts each key at an offset and length in one file."""
    count = len(spans)
    keys = varint(count, *[0] * (count - 1), *map(len, spans)) + b"".join(spans)
    offsets, lengths = zip(*spans.values())
    return b"\0" + ocdbt_file_table(file) + keys + varint(*lengths, *[1] * count, *[0] * count, *offsets)


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
