"""Rewrites manifests with a correct checksum, so that the parser is reached."""

import copy

import msgpack

from jaxckpt.format import layout
from jaxckpt.format.chunks import crc32c


def read_fields(path):
    return msgpack.unpackb((path / layout.MANIFEST).read_bytes())


def edited(fields, *edits):
    """A copy of `fields` with each (keys, value) set."""
    fields = copy.deepcopy(fields)
    for (*parents, key), value in edits:
        try:
            node = fields
            for parent in parents:
                node = node[parent]
            node[key] = copy.deepcopy(value)
        except (LookupError, TypeError):  # an earlier edit took the place away
            pass
    return fields


def sealed(data):
    """`data` with its last four bytes made the checksum of the rest."""
    return data[:-4] + crc32c(data[:-4]).to_bytes(4, "little")


def packed(fields):
    return sealed(msgpack.packb({**{k: v for k, v in fields.items() if k != "crc32c"}, "crc32c": bytes(4)}))


def write_fields(path, fields):
    (path / layout.MANIFEST).write_bytes(packed(fields))
