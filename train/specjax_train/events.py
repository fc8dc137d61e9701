"""A run's log, in the form that TensorBoard reads."""

import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from specjax.models.json_files import Json

PREFIX = "events.out.tfevents.specjax."


class Events:
    """Starts a new file in the place of any earlier one. A `SummaryWriter` would hide errors in its thread."""

    def __init__(self, folder: Path) -> None:
        for earlier in folder.glob(f"{PREFIX}*"):
            earlier.unlink()
        self._writer = RecordWriter(str((folder / f"{PREFIX}{time.time_ns()}").absolute()))

    def add(self, *rows: Json) -> None:
        for row in rows:
            figures = {name: each for name, each in row.items() if isinstance(each, float)}
            values = [Summary.Value(tag=name, simple_value=each) for name, each in figures.items()]
            event = Event(wall_time=time.time(), step=int(row["step"]), summary=Summary(value=values))
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
