"""A site's leaf node, from its generated configuration, beside the fleet's own broker."""

import re

import pytest
from commands import refused
from secured import SecuredFleet
from servers import accepts, free_broker_port, wait_until

from flowstate.cloud.broker.config import LEAF_OFFSET
from flowstate.cloud.broker.credentials import site_login
from flowstate.proto import messages
from flowstate.proto.errors import PeerError


@pytest.fixture
def fleet(tmp_path):
    with SecuredFleet(tmp_path, managed=True) as fleet:
        yield fleet


class Site:
    def __init__(self, fleet, name):
        self.fleet, self.name, self.port = fleet, name, free_broker_port()
        self.url = f"tls://127.0.0.1:{self.port}"
        self.write()
        self.server = fleet.run_server(f"{name}/nats.conf", self.port)

    def write(self, *flags):
        self.fleet.configure(self.name, "--site", self.name, "--nats", self.url, *flags)

    def refresh(self):
        self.write("--reload", f"kill -HUP {self.server.pid}")


def test_a_site_enrols_syncs_and_revokes_under_the_same_permissions(fleet):
    fleet.serve()
    assert not accepts(fleet.ports[0] + LEAF_OFFSET)
    site = Site(fleet, "depot")
    token = fleet.aggregator.invite(nats=site.url)
    site.refresh()
    device = fleet.device("a", token)
    site.refresh()
    device.flow("log").update({"n": 1})
    device.sync()
    assert fleet.aggregator.flow("log").get()["n"] == 1
    assert not fleet.admits(None, site.port)
    client = fleet.client(fleet.signer("a"), site.port)
    client.subscribe(">"), client.subscribe(messages.request_subject(fleet.key)), client.flush()
    assert len(client.errors) == 2
    fleet.aggregator.revoke("a")
    site.refresh()
    assert client.ended.wait(20)


def test_a_sites_login_hears_no_requests_is_no_clients_and_can_be_taken_away(fleet):
    site = Site(fleet, "depot")
    fleet.configure("other", "--site", "other", "--nats", "tls://127.0.0.1:1")
    user, password = site_login(fleet.aggregator.host.signer, "depot")
    assert "password" not in (fleet.root / "other/logins.conf").read_text()
    site.server.kill()
    # Whoever holds the site's machine can take the logins out of its configuration.
    config = fleet.root / "depot/nats.conf"
    config.write_text(re.sub(r"(?m)^(include|authorization) .*", "", config.read_text()))
    fleet.serve()
    site.server.start()
    client = fleet.client(user=user, **{"pass": password})
    assert client.ended.wait(20) and "Authorization Violation" in client.errors[0]

    thief = fleet.client(port=site.port)
    cloud = messages.request_subject(fleet.key)
    for subject in (">", cloud, f"{cloud} aggregators", cloud.replace("cloud", "*"), cloud.replace("cloud", ">")):
        thief.subscribe(subject)
    inbox = messages.inbox_subject(fleet.key, bytes(32), bytes(8))
    thief.subscribe(inbox), thief.flush()
    hub = fleet.client(fleet.aggregator.host.signer)
    wait_until(lambda: hub.publish(inbox, b"linked") or thief.messages.qsize())
    device = fleet.device("a")
    device.sync()
    hub.publish(inbox, b"last")
    assert not any(is_request(data, fleet.key) for data in iter(thief.next, b"last"))

    fleet.configure(None, "--remove-site", "depot")
    assert hub.ended.wait(20)
    device.sync()
    hub = fleet.client(fleet.aggregator.host.signer)
    for _ in range(15):  # the site tries again every second
        hub.publish(inbox, b"after")
        assert not thief.ended.wait(0.1)
    assert b"after" not in list(thief.messages.queue)
    again = "cloud", "broker-config", fleet.folder, fleet.root / "new", "--site", "depot", "--nats", site.url
    assert "choose another name" in refused(*again)


def is_request(data, fleet):
    try:
        return messages.open_message(data, fleet, fleet).sender != fleet
    except PeerError:
        return False
