"""One line an epoch, in metrics.jsonl and for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

type EpochMetrics = dict[str, Any]


@contextlib.contextmanager
def open_log(folder: Path, lines: list[EpochMetrics]) -> Iterator[Callable[[EpochMetrics], None]]:
    """Starts the log over from the `lines` of a checkpoint, and yields a function to add one."""
    for old in folder.glob("events.out.tfevents.*"):
        old.unlink()
    # `SummaryWriter` writes in a thread, and waits for it for ever once the disk is full.
    board = contextlib.closing(EventsWriter(str(folder / "events")))
    with board as events, (folder / "metrics.jsonl").open("w") as file:

        def write(line: EpochMetrics) -> None:
            print(json.dumps(line), file=file, flush=True)
            values = [{"tag": k, "simple_value": x} for k, x in line.items() if x is not None]
            summary = {"value": values}
            events.write_event(Event(wall_time=time.time(), step=line["step"], summary=summary))
            events.flush()

        for line in lines:
            write(line)
        yield write
