"""The broker's certificates and the sites' passwords. All follow from the fleet key, so none needs a backup."""

from __future__ import annotations

import ipaddress
import json
import ssl
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from ...proto.errors import UsageError
from ...proto.identity import Signer
from ...proto.packing import pack
from ...sync.nats.tls import certify

_SECRET = b"flowstate broker secret\x00"
_MAX_PEM_BYTES = 1 << 20


def _secret(fleet: Signer, *purpose: object) -> bytes:
    """An Ed25519 signature is always the same, and nobody else can make it."""
    return sha256(fleet.sign(_SECRET, pack(list(purpose)))).digest()


def site_login(fleet: Signer, name: str) -> tuple[str, str]:
    """A user and a password, neither of which shows the name."""
    return f"site_{_secret(fleet, 'site', name).hex()[:24]}", _secret(fleet, "password", name).hex()


def cluster_authority(fleet: Signer) -> Signer:
    """Not the fleet key itself: a route sees everything, and a site holds a certificate from that key."""
    return Signer(_secret(fleet, "cluster"))


def authority_pem(authority: Signer) -> bytes:
    return ssl.DER_cert_to_PEM_cert(certify(authority.key, authority.key, authority)).encode()


def server_pem(authority: Signer, hosts: Iterable[str], site: str = "") -> bytes:
    """A certificate and its key. They share a file, so that no reload can find one new and the other old."""
    hosts = sorted(set(hosts))
    seed = _secret(authority, "server", site, hosts)
    certificate = certify(Signer(seed).key, authority.key, authority, [_name(host) for host in hosts])
    return ssl.DER_cert_to_PEM_cert(certificate).encode() + _key_pem(Ed25519PrivateKey.from_private_bytes(seed))


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def read_pem(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_PEM_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return data.decode(json.detect_encoding(data), "replace").encode()


def own_pem(certificates: bytes, key: bytes) -> bytes:
    """The user's chain and key, checked and written anew."""
    try:
        chain = x509.load_pem_x509_certificates(certificates)
    except ValueError:
        raise UsageError("the certificate file holds no certificate in PEM") from None
    try:
        private = load_pem_private_key(key, None)
    except TypeError:
        raise UsageError("the key has a passphrase, which nats-server cannot take: remove it") from None
    except (ValueError, UnsupportedAlgorithm):
        raise UsageError("the key file holds no private key in PEM") from None
    if private.public_key() != chain[0].public_key():
        raise UsageError("the key does not belong to the first certificate in the certificate file")
    return b"".join(one.public_bytes(Encoding.PEM) for one in chain) + _key_pem(private)


def _key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
