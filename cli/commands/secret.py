"""`flowstate secret`, and the flag --secret-file: encryption at rest. No secret is ever printed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..arguments import Args, Commands, file_name
from ..display.output import say, say_json
from ..folders import is_aggregator, is_device, open_either
from ..mistakes import Mistake

_SECRET, _SECRET_FILE = _VARIABLES = "FLOWSTATE_SECRET", "FLOWSTATE_SECRET_FILE"


def register(commands: Commands) -> None:
    group = commands.group(
        "secret",
        "make or change the secret that encrypts a folder",
        example="flowstate secret new robot.secret\nflowstate key robot-1 --secret-file robot.secret",
    )
    parser = group.add(
        "new",
        _new,
        "write a random secret to a new file",
        details="A folder that is made with it is encrypted, and nothing opens it without.",
        example="flowstate secret new fleet.secret\nflowstate cloud init fleet --secret-file fleet.secret",
    )
    parser.add_argument("file", metavar="FILE", type=file_name, help="the file, which only you will be able to read")

    parser = group.add(
        "change",
        _change,
        "give an encrypted folder another secret",
        details="Processes that have the folder open go on. Older backups keep the old secret.",
        example="flowstate secret change fleet new.secret --secret-file fleet.secret",
    )
    parser.add_folder()
    parser.add_argument("new", metavar="NEW_FILE", type=file_name, help="from `flowstate secret new`")


@contextmanager
def using_secret(file: str | None) -> Iterator[None]:
    """Put --secret-file in place of the environment's secret, which is where every opening of a folder looks."""
    if file is None:
        yield
        return
    from ...sync.storage.key_file import load_secret

    secret = load_secret(Path(file))
    assert secret is not None
    before = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    # A pipe can be read only once, and some commands open their folder twice.
    name, value = (_SECRET_FILE, file) if os.path.isfile(file) else (_SECRET, secret.hex())
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update(before)


def _new(args: Args) -> None:
    from ...sync.storage.files import create_once
    from ...sync.storage.key_file import SECRET_BYTES

    _check_apart(args.file)
    if not Path(args.file).parent.is_dir():
        raise Mistake(f"cannot write {args.file}", "name a file in a folder that exists")
    if os.path.lexists(args.file) or not create_once(Path(args.file), f"{os.urandom(SECRET_BYTES).hex()}\n".encode()):
        raise Mistake(f"{args.file} exists, and may be all that opens some folder", "name a new file")
    if args.json:
        say_json({"file": args.file})
    else:
        say(f"Wrote a secret to {args.file}. Back it up: without it, a folder that it encrypts is lost.")
        say(f"Give --secret-file {shlex.quote(args.file)} when the folder is made, and whenever it is opened.")


def _change(args: Args) -> None:
    from ...sync.storage.key_file import load_secret

    _check_apart(args.new)
    new = load_secret(Path(args.new))
    assert new is not None
    with open_either(args.folder) as holder:
        if new == load_secret(None):
            raise Mistake("the new secret is the same as the present one", "make another with `flowstate secret new`")
        holder.change_secret(new)
    if args.json:
        say_json({"folder": args.folder})
    else:
        say(f"From now on only the new secret opens {args.folder}. Older backups of it keep the old one.")


def _check_apart(file: str) -> None:
    folder = str(Path(file).parent)
    if is_device(folder) or is_aggregator(folder):
        raise Mistake("a secret beside the data that it encrypts protects nothing", "keep it in another folder")
