"""The fleet key as a certificate authority. A token pins that key, so it pins the broker too, with no file to copy."""

from __future__ import annotations

import os
import ssl
import threading
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from ...proto.identity import SIGNATURE_BYTES, Signer
from .credentials import CredentialFiles

# A robot without a battery for its clock wakes in 1970, and one that was away for years must still get in.
_FROM, _UNTIL = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_loading = threading.Lock()


def certify(key: bytes, issuer: bytes, signer: Signer | None, names: list[x509.GeneralName] | None = None) -> bytes:
    """A certificate in DER, always the same: a server's for `names`, or without them an authority's.

    Without `signer` its signature is worthless, which does not matter in a root that is trusted as it stands.
    """
    public, is_authority = Ed25519PublicKey.from_public_bytes(key), names is None
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
    serial = int.from_bytes(sha256(key + issuer).digest()[:16]) | 1
    builder = (
        x509.CertificateBuilder(_name(issuer), _name(key), public, serial, _FROM, _UNTIL)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
    )
    if names is not None:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    # A Signer does not hand out its private key. The signature is the certificate's last bytes, so it is swapped in.
    draft = builder.sign(Ed25519PrivateKey.from_private_bytes(bytes(32)), None)
    data = draft.public_bytes(Encoding.DER)
    return data if signer is None else data[:-SIGNATURE_BYTES] + signer.sign(b"", draft.tbs_certificate_bytes)


def _name(key: bytes) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"FlowState {key.hex()[:32]}")])


def client_context(fleet: bytes | None, ca: bytes | None, files: CredentialFiles) -> ssl.SSLContext:
    """Trusts `ca` alone if there is one, and otherwise the fleet key and the system's authorities."""
    with _loading:
        store = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        return _context(fleet, ca, files, store, hash(files.certificate_contents()))


@lru_cache(maxsize=8)  # reading the system's store costs far more than a handshake
def _context(fleet: bytes | None, ca: bytes | None, files: CredentialFiles, *_cache_key: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # `ca` may be an intermediate, or the server's own
    files.load_certificate(context)
    if ca is not None:
        context.load_verify_locations(cadata=ca)
        return context
    context.load_default_certs()
    if fleet is not None:
        context.load_verify_locations(cadata=certify(fleet, fleet, None))
    return context
