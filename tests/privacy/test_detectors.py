"""What the built-in detectors find, and what they leave."""

import json
import re
from pathlib import Path

import pytest

from flowstate.edge.redaction.policy import Redaction

BOOKINGS = Path(__file__).parents[3] / "shared" / "data" / "booking.jsonl"
RANDOM = "q7Zt4Lm9Xw2Rb8Kd5Vn3Hs6J"  # joined to its prefixes below, so that no scanner takes this file for a leak
FOUND = {
    "email": [
        "ada@example.org",
        "Ada.Lovelace+trip@mail.example.co.uk",
        "o'hara@example.org",
        "mary.o'neil@example.org",
        "zoë@bücher.example",
        "ada%2Btrip%40example.org",
    ],
    "phone": [
        "+44 20 7946 0958",
        "+44 (0)20 7946 0958",
        "+14155550123",
        "+1 (415) 555-0123",
        "(415) 555-0123",
        "415-555-0123",
        "1-800-555-0199",
        "415.555.0123",
        "020 7946 0958",
        "07700 900123",
        "06 39 98 12 34",
        "(02) 5550 1234",
    ],
    "card": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "3782 822463 10005",
        "2223003122003222",
        "6011111111111117",
    ],
    "api_key": [
        *(prefix + RANDOM for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-", "hf_", "fs1_")),
        "AKIA" + "Q7ZT4LM9XW2RB8KD",
        f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
        f"-----BEGIN EC {'PRIVATE'} KEY-----\n{RANDOM}\n-----END EC PRIVATE KEY-----",
    ],
}


@pytest.mark.parametrize(("name", "data"), [(name, data) for name in FOUND for data in FOUND[name]])
def test_it_is_replaced_whole_and_what_surrounds_it_stays(name, data):
    for frame in ("{}", "Use {}.", "({}), or", "x='{}'", "one\\n{}\\ntwo", "请联系{}谢谢", "<b>{}</b>"):
        assert Redaction().value(frame.format(data)) == frame.format(f"[{name}]")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("my phone number is 4155550123", "my phone number is [phone]"),
        ({"home_phone": "4155550123", "order": "4155550123"}, {"home_phone": "[phone]", "order": "4155550123"}),
        (f"Authorization: Bearer {RANDOM}", "Authorization: Bearer [api_key]"),
        (f"MAPS_API_KEY={RANDOM}", "MAPS_API_KEY=[api_key]"),
        (f'{{"apiKey": "{RANDOM}"}}', '{"apiKey": "[api_key]"}'),
        ("in 2024 4111 1111 1111 1111 123", "in 2024 [card] 123"),
    ],
)
def test_what_is_around_it_can_give_it_away(before, after):
    assert Redaction().value(before) == after


@pytest.mark.parametrize(
    "text",
    [
        "reservation ZFA04Y, flight HAT136, credit_card_4421486, mia_li_3668",
        "2024-05-15T15:00:00+05:30 05-15-2024 10:30 1715785200000 1715785200000000",
        "4111111111111112 0.4111111111111111 order_4111111111111111 4111111111111111.5",
        "41111111-1111-1111-4111-111111111111 12-345678",
        "192.168.100.1000 10.200.100.1 v1.415.555.0123 +12.3456789 -33.8688197 +1234567",
        "left-pad@1.3.0 icon@2x.png git@github.com:a/b.git @property a @ b.T",
        "sk-learn-compatible-estimators hf_hub_download_to_cache_dir api_key=settings.provider_api_key",
        "ISBN 978-0-306-40615-7, hotel 12345678, microphone 44100000",
    ],
)
def test_ids_dates_and_code_are_left_alone(text):
    assert Redaction().value(text) == text


@pytest.mark.timeout(60)  # at this size, a quadratic search takes many minutes
@pytest.mark.parametrize(
    "unit",
    ["a", "a.", "a@", "a@a.", "%2B", "%2Ba", "4", "4111 ", "+1 ", "(0", "sk-", "eyJ", "apikey=", "\\", '["', "["],
)
def test_repetitive_input_does_not_stall_a_write(unit):
    text = unit * (150_000 // len(unit))
    assert Redaction().value(f"{text} ada@example.org").endswith(" [email]")


@pytest.mark.skipif(not BOOKINGS.exists(), reason="the public data is not here")
def test_only_the_addresses_change_in_real_bookings():
    policy, changed = Redaction(), 0
    for line in BOOKINGS.read_text().splitlines()[::5]:
        messages = json.loads(line)["messages"][1:]
        expected, count = re.subn(r"[a-z0-9._]+@example\.com", "[email]", json.dumps(messages))
        assert policy.value(messages) == json.loads(expected)
        changed += count
    assert changed > 10
