"""Commits to a Delta table what Spark writes and `deltalake` does not, as the Delta protocol describes it."""

import base64
import json
import string
import struct
import uuid
import zlib

_BASE_85 = string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#"


def actions(table, kind):
    """Of all its commits, oldest first."""
    lines = (line for path in sorted(table.glob("_delta_log/*.json")) for line in path.read_text().splitlines())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(table, *changes):
    version = len(list(table.glob("_delta_log/*.json")))
    (table / f"_delta_log/{version:020d}.json").write_text("\n".join(map(json.dumps, changes)))


def requiring(*names):
    features = {"readerFeatures": names, "writerFeatures": names}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


def delete_by_vector(table, added, rows, also=()):
    """Marks up to 4,096 of the first 65,536 rows of a file as deleted, in a Roaring bitmap beside it.

    `also` are the other features that the table requires.
    """
    bitmap = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *sorted(rows))
    name = uuid.uuid4()
    content = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{name}.bin").write_bytes(content)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": base64.b85encode(name.bytes).decode().translate(str.maketrans(_BASE_85, _Z85)),
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": len(rows),
    }
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 0}
    commit(table, requiring("deletionVectors", *also), {"remove": removed}, {"add": added | {"deletionVector": vector}})


def change_schema(table, change):
    """`change` edits the list of top-level fields in place."""
    metadata = actions(table, "metaData")[-1]
    change((schema := json.loads(metadata["schemaString"]))["fields"])
    configuration = metadata["configuration"] | {"delta.columnMapping.maxColumnId": "100"}
    commit(table, {"metaData": metadata | {"schemaString": json.dumps(schema), "configuration": configuration}})
