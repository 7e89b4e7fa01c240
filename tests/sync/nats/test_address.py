import ssl

import pytest
from wire import FLEET

from flowstate.proto.errors import UsageError
from flowstate.sync.nats.address import embed_ca, parse_url, redact
from flowstate.sync.nats.tls import certify

DER = certify(FLEET.key, FLEET.key, FLEET)
PEM = ssl.DER_cert_to_PEM_cert(DER)


@pytest.mark.parametrize(
    ("url", "shown", "user", "password"),
    [
        ("localhost", "nats://localhost:4222", None, None),
        (" NATS://127.0.0.1:1/\r\n", "nats://127.0.0.1:1", None, None),
        ("tls://[::1]:7", "tls://[::1]:7", None, None),
        ("wss://me:secret@a.example/nats/v1,ws://b", "wss://a.example:443/nats/v1,ws://b:80", "me", "secret"),
        ("a,ws://b?tls_first", "tls://a:4222,wss://b:443", None, None),
        ("nats://token@broker_1", "nats://broker_1:4222", "token", None),
        ("nats://me:p@ss:w/rd%2C@a.example", "nats://a.example:4222", "me", "p@ss:w/rd,"),
        ("me:secret@a:1, nats://you:secret@b:2,c", "nats://a:1,nats://b:2,nats://c:4222", "me", "secret"),
    ],
)
def test_a_url_is_read_and_shown_without_its_credentials(url, shown, user, password):
    first = parse_url(url)[0]
    assert (redact(url), first.user, first.password) == (shown, user, password)
    assert "secret" not in repr(first)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "nats://",
        "a,,b",
        "a..b",
        "nats://me:secret",
        "http://me:secret@host",
        "ws://secret@host/a b",
        "tls://me:secret@host?tls_first=1",
        "nats://me:secret@host:65536",
        "nats://me:secret@host:0",
        "nats://me:12,secret@host",
        "nats://me:secret@host/path",
        "nats://me:secret@ho st",
        ",".join(["secret@host"] * 17),
        "tls://me:secret@host?ca=",
        "tls://me:secret@host?ca=AAAA",
        "tls://me:secret@host?ca=/etc/ssl/ca.pem",
        "tls://me:secret@host?ca=é",
        "tls://me:secret@host?pin=AAAA",
        "x" * 9000,
        None,
    ],
    ids=lambda url: str(url)[:32],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="NATS URL") as caught:
        parse_url(url)
    assert "secret" not in str(caught.value) + redact(url)


@pytest.mark.parametrize(
    "content",
    [DER, PEM.encode(), PEM.replace("\n", "\r\n").encode("utf-8-sig"), PEM.encode("utf-16"), f"Zoë\n{PEM}".encode()],
    ids=["der", "pem", "windows", "utf-16", "commented"],
)
def test_an_authority_is_taken_from_its_file_into_the_url_and_demands_tls_of_every_address(tmp_path, content):
    (tmp_path / "my@ca").write_bytes(content)
    url = embed_ca(f"tls://a:1,b?ca={tmp_path}/my@ca")
    assert [(address.scheme, address.ca) for address in parse_url(url)] == [("tls", DER)] * 2
    assert (embed_ca(url), redact(url)) == (url, "tls://a:1,tls://b:4222")


def test_a_password_that_looks_like_an_authority_stays_a_password():
    (address,) = parse_url(embed_ca("me:x?ca=y@host"))
    assert (address.password, address.ca) == ("x?ca=y", None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), ("", "no certificate"), (PEM[:-90], "no certificate"), (PEM * 40, "too large")],
    ids=["missing", "empty", "cut", "bundle"],
)
def test_a_file_that_is_no_authority_is_refused(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "ca").write_text(content)
    with pytest.raises(UsageError, match=cause):
        embed_ca(f"tls://a?ca={tmp_path}/ca")
