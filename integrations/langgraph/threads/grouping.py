"""Group commit. LangGraph saves from several threads at once, and the calls that wait together share one node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .recording import Recorder, Target
from .thread import Thread

MAX_GROUP = 64


@dataclass(eq=False)
class Call:
    """A put or put_writes. It returns only once it is on disk, whichever caller wrote it."""

    targets: Sequence[Target]  # the checkpoints whose cursors it may move
    record: Callable[[Thread], None]
    done: bool = False
    alone: bool = False


class Queue:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._waiting: dict[Call, None] = {}

    @contextmanager
    def holding(self, call: Call) -> Iterator[None]:
        self._waiting[call] = None
        try:
            yield
        finally:
            del self._waiting[call]

    def run(self, call: Call, thread: Thread) -> None:
        """Needs the saver's lock. If a group fails, its calls run one by one, so each gets only its own error."""
        others = [
            other
            for other in self._waiting.copy()
            if other is not call and other.targets[0].thread_id == thread.id and not (other.done or other.alone)
        ]
        if others and not call.alone:
            group = [call, *others[: MAX_GROUP - 1]]
            targets = [target for each in group for target in each.targets]
            try:
                with self._recorder.undoing_on_error(targets), thread.in_one_node():
                    for each in group:
                        each.record(thread)
            except Exception:
                for each in group:
                    each.alone = True
                thread.refresh()
            else:
                for each in group:
                    each.done = True
                return
        call.record(thread)
        call.done = True
