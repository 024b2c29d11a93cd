"""Read the scalars of a TensorBoard directory.

TensorBoard's own reader checks every record's CRC in pure Python, which would take minutes for a complete study.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

from ..tags import EPISODE_LENGTH_TAG, EPISODE_RETURN_TAG

EVENT_FILE_GLOB = "*tfevents*"


class EventLog(NamedTuple):
    curves: dict[str, pd.Series]
    elapsed_seconds: dict[str, pd.Series]  # for each point of each curve, without the gaps between event files
    flags: dict[str, str]  # from CleanRL's table of hyperparameters


def is_event_file(path: Path) -> bool:
    """An experiment's name can contain "tfevents", and then so do its directory, its sweep log and its figures."""
    return path.is_file() and bool(re.search(r"(^|\.)tfevents(\.\d|$)", path.name)) and path.suffix != ".log"


def find_event_files(directory: Path) -> list[Path]:
    return sorted(filter(is_event_file, directory.glob(EVENT_FILE_GLOB)))


def iterate_records(data: bytes) -> Iterator[tuple[Event, bytes]]:
    """Each event with its raw record: length (8 bytes), CRC (4), event and CRC (4). A corrupt one ends the file."""
    offset = 0
    while offset + 12 <= len(data):
        end = offset + 16 + struct.unpack_from("<Q", data, offset)[0]
        if end > len(data):
            return
        try:
            yield Event.FromString(data[offset + 12 : end - 4]), data[offset:end]
        except DecodeError:
            return
        offset = end


def iterate_scalars(event: Event) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
            yield value.tag, float(make_ndarray(value.tensor))


def parse_flag_table(event: Event) -> dict[str, str]:
    for value in event.summary.value:
        if value.tag == "hyperparameters/text_summary":
            return dict(re.findall(r"^\|(\w+)\|(.*)\|$", value.tensor.string_val[0].decode(), re.MULTILINE))
    return {}


def remove_text_summaries(data: bytes) -> bytes:
    return b"".join(
        record
        for event, record in iterate_records(data)
        if not any(value.tensor.string_val for value in event.summary.value)
    )


def read_events(directory: Path) -> EventLog:
    points: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    flags: dict[str, str] = {}
    seconds = 0.0

    def purge_points(tag: str, first_step: int) -> None:
        while points[tag] and points[tag][-1][0] >= first_step:
            points[tag].pop()

    for path in find_event_files(directory):
        purged_tags: set[str] = set()
        time_origin = None
        for event, _ in iterate_records(path.read_bytes()):
            if time_origin is None:
                time_origin = event.wall_time - seconds
            seconds = event.wall_time - time_origin
            if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                for tag in points:
                    purge_points(tag, event.step)
                purged_tags |= {EPISODE_RETURN_TAG, EPISODE_LENGTH_TAG}  # Several episodes can end at one step.
            scalars = list(iterate_scalars(event))
            if not scalars:
                flags = parse_flag_table(event) or flags
            for tag, value in scalars:
                if tag not in purged_tags:  # A later file replaces a curve from its first step, even without START.
                    purged_tags.add(tag)
                    purge_points(tag, event.step)
                points[tag].append((event.step, value, seconds))
    log = EventLog({}, {}, flags)
    for tag, rows in points.items():
        if rows:
            steps, values, times = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
            log.curves[tag] = pd.Series(values, list(steps))
            log.elapsed_seconds[tag] = pd.Series(times, log.curves[tag].index)
    return log
