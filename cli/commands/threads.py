"""`flowstate import-threads`: the threads of a LangGraph SqliteSaver move into a device."""

from __future__ import annotations

from ..arguments import Args, Commands
from ..display.output import plural, say, say_json, warn
from ..display.progress import Progress
from ..folders import open_device
from ..mistakes import Mistake


def register(commands: Commands) -> None:
    parser = commands.add(
        "import-threads",
        _import_threads,
        "copy in the threads of a LangGraph SqliteSaver",
        details="Each copy is compared with its original. Run it again to add what is new. FILE is only read.",
        example="flowstate import-threads robot-1 checkpoints.sqlite",
    )
    parser.add_folder("the device's folder, made if it is missing")
    parser.add_argument("file", metavar="FILE", help="the SqliteSaver's database")
    parser.add_argument(
        "--prefix", default="langgraph/threads/", help="your FlowStateSaver's prefix (default: %(default)s)"
    )


def _import_threads(args: Args) -> None:
    from ...integrations.langgraph.importing import ThreadsNotImported
    from ...integrations.langgraph.sqlite_file import open_sqlite_file

    with open_sqlite_file(args.file) as file, open_device(args.folder, create=True) as replica:
        try:
            with Progress("importing checkpoints") as progress:
                threads = file.import_into(replica, args.prefix, progress.update)
        except ThreadsNotImported as error:
            threads = error.threads
    failed = [thread for thread in threads if thread.problem]
    if args.json:
        say_json([thread._asdict() for thread in threads])
    else:
        for thread in threads:
            if thread.problem or thread.skipped:
                warn(f"{thread.thread_id}: {thread.problem or thread.skipped}")
        matching = sum(not (thread.problem or thread.skipped) for thread in threads)
        added = plural(sum(thread.added for thread in threads), "checkpoint")
        say(f"added {added}; {matching:,} of {plural(len(threads), 'thread')} compared equal")
    if failed:
        raise Mistake(f"{plural(len(failed), 'thread')} failed", f"keep {args.file}; the other threads are in")
