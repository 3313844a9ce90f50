"""Reading back what the trackers wrote, with their own libraries."""

import json
import struct
from pathlib import Path

_WANDB_HEADER, _WANDB_BLOCK = 7, 32768


def board_of(run):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    return EventAccumulator(str(Path(run) / "tensorboard"), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars_of(board):
    return {tag: [(event.step, event.value) for event in board.Scalars(tag)] for tag in board.Tags()["scalars"]}


def histograms_of(board):
    return {
        tag: {event.step: event.histogram_value for event in board.Histograms(tag)}
        for tag in board.Tags()["histograms"]
    }


def wandb_records(run, kind):
    """Those of one kind, from every start of an offline run. Its files are in the format of LevelDB's logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, payload = path.read_bytes(), _WANDB_HEADER, b""
        while at + _WANDB_HEADER <= len(data):
            if (room := -at % _WANDB_BLOCK) < _WANDB_HEADER:
                at += room
            _, length, part = struct.unpack_from("<IHB", data, at)
            at += _WANDB_HEADER + length
            payload += data[at - length : at]
            if part in (1, 4):  # a whole record, or the last piece of one
                record, payload = Record.FromString(payload), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
