"""`flowstate compact`: a device gives disk back."""

from __future__ import annotations

from .arguments import Args, Commands, duration, size
from .folders import open_device
from .output import format_bytes, plural, say, say_json, warn
from .progress import Progress


def register(commands: Commands) -> None:
    parser = commands.add(
        "compact",
        _compact,
        "shrink a device's folder",
        details="Every state reads the same afterwards, and nothing is dropped that only this\n"
        "device has. It exits with 1 if the folder is still over --max-bytes.",
        example="flowstate compact robot-1\nflowstate compact robot-1 --max-bytes 1GB --idle 12h",
    )
    parser.add_folder("a device's folder")
    parser.add_argument(
        "--max-bytes",
        metavar="SIZE",
        type=size,
        help="while the folder is larger, evict tensors and idle flows that the aggregator holds",
    )
    parser.add_argument(
        "--idle",
        metavar="DURATION",
        type=duration,
        default="1h",
        help="a flow is idle once its newest node is this old (default: 1h)",
    )


def _compact(args: Args) -> int:
    with open_device(args.folder) as replica, Progress("compacting") as progress:
        done = replica.compact(args.max_bytes, idle_s=args.idle, progress=progress.update)
    if args.json:
        say_json(vars(done))
        return int(done.excess_bytes > 0)
    say(f"Compacted {args.folder} from {format_bytes(done.bytes_before)} to {format_bytes(done.bytes_after)}.")
    if done.evicted_chunks or done.evicted_flows:
        evicted = f"{plural(done.evicted_chunks, 'chunk')} of tensors and {plural(len(done.evicted_flows), 'flow')}"
        say(f"Evicted {evicted}. They are fetched again when they are read.")
    if done.excess_bytes:
        excess = format_bytes(done.excess_bytes)
        warn(f"It is still {excess} over: the rest is unacknowledged or not idle. Sync first, or lower --idle.")
    return int(done.excess_bytes > 0)
