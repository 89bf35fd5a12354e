"""Reads what Weights & Biases writes offline: LevelDB's log format, with a protobuf in each record."""

import json
import struct

_BLOCK, _HEADER = 32768, 7


def wandb_runs(folder):
    """Returns each attempt's run, oldest first, with its id, tags, exit code and metrics by step."""
    paths = sorted(folder.sinks.glob("wandb/offline-run-*/run-*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [_run(path) for path in paths]


def _run(path):
    run = {"steps": {}, "preempted": False}
    for record in _records(path.read_bytes()):
        if (kind := record.WhichOneof("record_type")) == "run":
            run |= {"id": record.run.run_id, "tags": list(record.run.tags)}
        elif kind == "exit":
            run["exit_code"] = record.exit.exit_code
        elif kind == "preempting":
            run["preempted"] = True
        elif kind == "history":
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            run["steps"][row["_step"]] = row
    return run


def _records(content):
    from wandb.proto.wandb_internal_pb2 import Record

    place, parts = _HEADER, b""
    while place + _HEADER <= len(content):
        if (left := -place % _BLOCK) and left < _HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        place += _HEADER + length
        parts += content[place - length : place]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""
