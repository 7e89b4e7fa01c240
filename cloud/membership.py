"""The aggregator's side of enrolment."""

from __future__ import annotations

from typing import Any

from ..proto.errors import InvalidToken, InvalidValue, PeerError
from ..proto.identity import Certificate, Signer, check_signature
from ..proto.invitations import ENROLMENT, Grant
from ..proto.names import check_name
from ..proto.packing import fields, pack
from ..sync.store import Store

ENROLMENTS_TABLE = """CREATE TABLE enrolments (
    invitation BLOB, device BLOB, name TEXT, PRIMARY KEY (invitation, device, name)) WITHOUT ROWID"""


def enrol(store: Store, fleet: Signer, device: bytes, body: Any, now: float) -> Certificate:
    """Asking again gives the same certificate and takes no further use of the invitation."""
    sealed, name, proof = fields(body, "an enrolment", bytes, str, bytes)
    try:
        grant = Grant.unseal(fleet.key, sealed)
        check_signature(grant.key, proof, ENROLMENT, pack([device, name]), "the enrolment")
    except PeerError as error:
        raise InvalidToken("the invitation was not issued by this fleet") from error
    check_name(name, "device name")
    database = store.database
    with database.write():
        held = store.certificates(fleet.key, device)
        sql = "SELECT 1 FROM enrolments WHERE invitation = ? AND device = ? AND name = ?"
        if database.value(sql, grant.key, device, name):
            for certificate in held:
                if (certificate.name, certificate.write) == (name, grant.allow):
                    return certificate
        if now > grant.expires_s:
            raise InvalidToken("the invitation has expired: ask for a new one")
        if database.value("SELECT count(*) FROM enrolments WHERE invitation = ?", grant.key) >= grant.uses:
            raise InvalidToken(f"the invitation is used up (it allowed {grant.uses}): ask for a new one")
        if database.value("SELECT 1 FROM certificates WHERE name = ? AND key != ?", name, device):
            raise InvalidValue(f"another device is already named {name!r}: choose another name")
        serial = held[0].serial + 1 if held else 1
        certificate = Certificate.issue(fleet, serial, name, device, grant.allow, grant.may_erase)
        store.add_certificate(certificate)
        database.run("INSERT OR IGNORE INTO enrolments VALUES (?, ?, ?)", grant.key, device, name)
    return certificate
