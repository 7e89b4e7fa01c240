"""A folder's key file, and the secret that may protect it.

The file holds the signing key and the key of the stored rows. The secret encrypts only the file, so changing it is one
rename.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ....proto.errors import Corrupted, WrongSecret
from ..vault import Vault
from . import files

Secret = bytes | os.PathLike[str] | Callable[[], bytes]
"""32 bytes; a file that holds them, raw or in hexadecimal; or a function that returns them."""

SECRET_BYTES = 32
_PLACE = b"key file"
_PLAIN, _ENCRYPTED = "plain", "encrypted"
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True, repr=False)
class Keys:
    seed: bytes
    storage: bytes
    secret: bytes | None

    @classmethod
    def new(cls, random: Callable[[int], bytes], secret: bytes | None) -> Keys:
        return cls(random(32), random(32), secret)

    @property
    def encrypted(self) -> bool:
        return self.secret is not None

    def vault(self) -> Vault:
        return Vault(self.storage, self.encrypted)

    def encode(self) -> bytes:
        data = self.seed + self.storage
        line = (
            f"{_ENCRYPTED} {Vault(self.secret, True).seal(_PLACE, data).hex()}"
            if self.secret
            else f"{_PLAIN} {data.hex()}"
        )
        return f"{line} {_checksum(line)}\n".encode()


def _checksum(line: str) -> str:
    """It tells a damaged file from a wrong secret."""
    return sha256(line.encode()).hexdigest()[:8]


def load_secret(secret: Secret | None) -> bytes | None:
    """With None, from FLOWSTATE_SECRET or FLOWSTATE_SECRET_FILE, if one of them is set. No error quotes a secret."""
    if secret is None:
        text, file = os.environ.get("FLOWSTATE_SECRET"), os.environ.get("FLOWSTATE_SECRET_FILE")
        if text is not None and file is not None:
            raise WrongSecret("both FLOWSTATE_SECRET and FLOWSTATE_SECRET_FILE are set: unset one")
        if text is not None:  # even if it is empty: a variable that failed to expand must not switch encryption off
            return _from_hex(text, "FLOWSTATE_SECRET")
        if file is None:
            return None
        secret = Path(file)
    if isinstance(secret, os.PathLike):
        return _from_file(Path(os.path.expanduser(secret)))
    found = secret() if callable(secret) else secret
    if not isinstance(found, bytes | bytearray) or len(found) != SECRET_BYTES:
        given = f"{len(found)} bytes" if isinstance(found, bytes | bytearray) else f"a {type(found).__name__}"
        raise WrongSecret(
            f"a secret is {SECRET_BYTES} random bytes, a Path to them or a function for them, not {given}"
        )
    return bytes(found)


def _from_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise WrongSecret(f"cannot read the secret's file: {error.strerror}") from None  # the name may be the secret
    if len(data) == SECRET_BYTES:
        return data
    return _from_hex(data.decode(json.detect_encoding(data), "replace"), str(path))


def _from_hex(text: str, source: str) -> bytes:
    try:
        secret = bytes.fromhex(text)
    except ValueError:
        secret = b""
    if len(secret) != SECRET_BYTES:
        raise WrongSecret(f"{source} must hold {2 * SECRET_BYTES} hexadecimal digits, as from `flowstate secret new`")
    return secret


def create_keys(path: Path, keys: Keys) -> bool:
    """False if somebody else was first."""
    return files.create_once(path, keys.encode())


def read_keys(path: Path, secret: bytes | None) -> Keys:
    try:
        with path.open("rb") as file:
            stored = file.read(_MAX_FILE_BYTES)
        mode, text, checksum = stored.decode(json.detect_encoding(stored)).split()
        data: bytes | None = bytes.fromhex(text)
    except OSError as error:
        raise files.disk_error(error, f"read the key {path}") from error
    except ValueError:
        mode = text = checksum = ""
    if checksum != _checksum(f"{mode} {text}") or mode not in (_PLAIN, _ENCRYPTED):
        raise Corrupted(f"{path} is not a key: restore it from a backup")
    if mode == _PLAIN and secret is not None:
        raise WrongSecret(f"a secret was given, but {path.parent} was made without one and is not encrypted")
    if mode == _ENCRYPTED:
        if secret is None:
            raise WrongSecret(
                f"{path.parent} is encrypted: give its secret, or set FLOWSTATE_SECRET or FLOWSTATE_SECRET_FILE"
            )
        data = Vault(secret, True).open(_PLACE, data)
    if data is None:
        raise WrongSecret(f"that is not the secret of {path.parent}")
    if len(data) != 64:
        raise Corrupted(f"{path} is not a key: restore it from a backup")
    return Keys(data[:32], data[32:], secret)


def change_secret(path: Path | None, keys: Keys, secret: Secret) -> Keys:
    if path is None or not keys.encrypted:
        raise WrongSecret("only a folder that was made with a secret can change it")
    if secret is None:
        raise WrongSecret("an encrypted folder cannot do without a secret")
    changed = Keys(keys.seed, keys.storage, load_secret(secret))
    files.replace(path, changed.encode())
    return changed
