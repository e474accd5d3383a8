"""TensorBoard's event files: one for each attempt, which it shows as one history."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def log(self, row: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        events, now = [], time.time()
        if self._writer is None:
            self._folder.mkdir(exist_ok=True)
            file = self._folder / f"events.out.tfevents.{now:.6f}.zenith"  # they are read in order of name
            self._writer = RecordWriter(file.open("xb", buffering=0))
            # A start makes TensorBoard forget what it has of this step and later ones.
            start = SessionLog(status=SessionLog.START)
            events += [Event(wall_time=now, file_version="brain.Event:2")]
            events += [Event(wall_time=now, step=row["step"], session_log=start)]
        values = [Summary.Value(tag=name, simple_value=row[name]) for name in row if name != "step"]
        for event in (*events, Event(wall_time=now, step=row["step"], summary=Summary(value=values))):
            self._writer.write(event.SerializeToString())

    def close(self, exit_code: int) -> None:
        if self._writer is not None:
            self._writer.close()
