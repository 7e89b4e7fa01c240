import pytest

from flowstate.proto.errors import UsageError
from flowstate.sync.broker_address import parse_url, redact


@pytest.mark.parametrize(
    ("url", "shown", "user", "password"),
    [
        ("localhost", "nats://localhost:4222", None, None),
        (" NATS://127.0.0.1:1/\r\n", "nats://127.0.0.1:1", None, None),
        ("tls://[::1]:7", "tls://[::1]:7", None, None),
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
        "ws://secret@host",
        "nats://me:secret@host:65536",
        "nats://me:secret@host:0",
        "nats://me:12,secret@host",
        "nats://me:secret@host/path",
        "nats://me:secret@ho st",
        ",".join(["secret@host"] * 17),
        "x" * 9000,
        None,
    ],
    ids=lambda url: str(url)[:32],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="NATS URL") as caught:
        parse_url(url)
    assert "secret" not in str(caught.value) + redact(url)
