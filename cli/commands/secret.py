"""`flowstate secret`: encryption at rest. No secret is ever printed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from ...sync.storage.folder.files import create_once
from ...sync.storage.folder.key_file import SECRET_BYTES, load_secret
from ..arguments import (
    FILE,
    folder_argument,
)
from ..command import command
from ..display.output import say, say_json
from ..errors import CommandError
from ..folders import is_aggregator, is_device, open_either


@command("flowstate secret new fleet.secret", "flowstate cloud init fleet --secret-file fleet.secret")
@click.argument("file", type=FILE, help="the file, which only you will be able to read; it must not exist")
def new(file: str, as_json: bool) -> None:
    """A folder that is made with it is encrypted, and nothing opens it without. A folder cannot be encrypted later."""
    _check_apart(file)
    if not Path(file).parent.is_dir():
        raise CommandError(f"cannot write {file}", "name a file in a folder that exists")
    if os.path.lexists(file) or not create_once(Path(file), f"{os.urandom(SECRET_BYTES).hex()}\n".encode()):
        raise CommandError(f"{file} exists, and may be all that opens some folder", "name a new file")
    if as_json:
        say_json({"file": file})
    else:
        say(f"Wrote a secret to {file}. Back it up: without it, a folder that it encrypts is lost.")
        say(f"Give --secret-file {shlex.quote(file)} when the folder is made, and whenever it is opened.")


@command("flowstate secret change fleet new.secret --secret-file fleet.secret")
@folder_argument()
@click.argument("new_file", type=FILE, help="from `flowstate secret new`")
def change(folder: str, new_file: str, as_json: bool) -> None:
    """Processes that have the folder open go on. Older backups keep the old secret."""
    _check_apart(new_file)
    secret = load_secret(Path(new_file))
    assert secret is not None
    with open_either(folder) as holder:
        if secret == load_secret(None):
            raise CommandError(
                "the new secret is the same as the present one", "make another with `flowstate secret new`"
            )
        holder.change_secret(secret)
    if as_json:
        say_json({"folder": folder})
    else:
        say(f"From now on only the new secret opens {folder}. Older backups of it keep the old one.")


def _check_apart(file: str) -> None:
    folder = str(Path(file).parent)
    if is_device(folder) or is_aggregator(folder):
        raise CommandError("a secret beside the data that it encrypts protects nothing", "keep it in another folder")
