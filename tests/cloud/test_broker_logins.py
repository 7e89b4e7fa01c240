"""Who gets in, and what they can hear and say, at a fleet's own secured nats-server."""

import logging
import os
import signal

import inside
import pytest
from secured import SecuredFleet
from servers import wait_until

from flowstate.proto import messages
from flowstate.proto.errors import InvalidToken, NetworkError
from flowstate.proto.identity import Signer
from flowstate.proto.invitations import Invitation
from flowstate.sync.nats.login import Login
from flowstate.sync.nats.tuning import NatsTuning

LINK = bytes(8)


@pytest.fixture
def fleet(tmp_path):
    with SecuredFleet(tmp_path, managed=True, nats=NatsTuning(first_failover_s=0.1)) as fleet:
        fleet.serve()
        yield fleet


def subscribe_to_everything(client, fleet, victim):
    cloud, inbox = messages.request_subject(fleet.key), messages.inbox_subject(fleet.key, victim.key, b"")
    prefix = cloud.removesuffix(".cloud")
    subjects = [">", "*.*.*", "*.*.*.*.*", f"{prefix}.>", f"{prefix}.*", f"{prefix}.device.*.*", f"{prefix}.device.>"]
    subjects += [cloud, f"{cloud} aggregators", f"{inbox}*", f"{inbox}>", f"{inbox}* group", "$SYS.>"]
    for subject in subjects:
        client.subscribe(subject)
    client.flush()
    return len(subjects)


def test_nobody_but_its_device_and_the_aggregator_hears_a_flow(fleet, caplog):
    caplog.set_level(logging.DEBUG)
    token = fleet.aggregator.invite(uses=5)
    narrow_token = fleet.aggregator.invite(["public/*"])
    writer, narrow = fleet.device("writer", token), fleet.device("narrow", narrow_token)
    narrow.sync()
    victim, invitation = fleet.signer("writer"), Signer(Invitation.from_token(token).seed)
    strangers = [fleet.client(), fleet.client(Signer(bytes(32))), fleet.client(Login.for_recovery(fleet.key).signer)]
    insiders = [fleet.client(fleet.signer("narrow")), fleet.client(invitation)]
    for stranger in strangers:
        subscribe_to_everything(stranger, fleet, victim)
        assert stranger.ended.wait(20) and "Authorization Violation" in stranger.errors[0]
    for insider in insiders:
        tried = subscribe_to_everything(insider, fleet, victim)
        assert ["Permissions Violation" in error for error in insider.errors] == [True] * tried
    control = fleet.client(victim)
    control.subscribe(messages.inbox_subject(fleet.key, victim.key, b"") + "*")
    control.flush()

    writer.flow("private").update({"card": "4111"})
    writer.sync()
    assert fleet.aggregator.flow("private").get()["card"] == "4111"
    assert control.next()
    for client in insiders:
        client.flush()
    assert [client.messages.qsize() for client in strangers + insiders] == [0] * 5
    assert "PRIVATE KEY" not in caplog.text and token not in caplog.text


def test_a_device_speaks_to_the_aggregator_and_its_peers_and_an_invitation_only_to_the_aggregator(fleet):
    token = fleet.aggregator.invite()
    fleet.device("a", token).sync()
    device, invitation = fleet.signer("a"), Signer(Invitation.from_token(token).seed)
    cloud, everyone = messages.request_subject(fleet.key), messages.broadcast_subject(fleet.key)
    inbox = messages.inbox_subject(fleet.key, bytes(32), LINK)
    subjects = [cloud, everyone, inbox, messages.request_subject(bytes(32)), "other", "$SYS.REQ.SERVER.PING"]

    def allowed(login, act):
        client = fleet.client(login)
        for subject in subjects:
            act(client, subject)
        client.flush()
        return [subject for subject in subjects if not any(f'"{subject}"' in error for error in client.errors)]

    assert allowed(device, lambda client, subject: client.publish(subject, b"")) == [cloud, everyone, inbox]
    assert allowed(device, lambda client, subject: client.subscribe(subject)) == [everyone]
    assert allowed(invitation, lambda client, subject: client.publish(subject, b"")) == [cloud]
    assert allowed(invitation, lambda client, subject: client.subscribe(subject)) == []
    with pytest.raises(InvalidToken, match="used up"):
        fleet.device("b", token)


def test_a_revoked_device_is_dropped_at_once_and_for_good_while_the_others_stay_connected(fleet, caplog):
    token = fleet.aggregator.invite(uses=2)
    stolen, honest = fleet.device("stolen", token), fleet.device("honest", token)
    stolen.sync(), honest.sync()
    thief, bystander = fleet.client(fleet.signer("stolen")), fleet.client(fleet.signer("honest"))
    fleet.aggregator.revoke("stolen")
    assert thief.ended.wait(20)
    bystander.flush()
    assert not bystander.ended.is_set()
    with pytest.raises(NetworkError, match=r"refused by the broker.*revoked"):
        stolen.sync(timeout=0.5)
    noise = [record.getMessage() for record in caplog.records if not record.name.startswith("flowstate")]
    # asyncio says this by itself when a server closes TLS at an unlucky moment.
    assert [line for line in noise if "eof_received() has no effect" not in line] == []
    fleet.lose("flowstate.db*")
    assert not fleet.admits(fleet.signer("stolen"))


def test_devices_outlive_the_database_and_the_server_and_an_invitation_is_told_that_it_is_void(fleet):
    token = fleet.aggregator.invite(uses=2)
    device = fleet.device("a", token)
    device.flow("log").update({"n": 1})
    device.sync()
    fleet.lose("flowstate.db*", "broker/*")
    assert fleet.admits(fleet.signer("a"))
    os.kill(inside.broker_pid(fleet.service), signal.SIGKILL)
    device.sync()
    assert fleet.aggregator.flow("log").get()["n"] == 1
    with pytest.raises(InvalidToken, match="void"):
        fleet.device("b", token)


def test_devices_return_to_a_fleet_of_which_only_the_key_and_settings_are_left(fleet, caplog):
    device = fleet.device("a")
    device.flow("log").update({"n": 1})
    device.sync()
    fleet.lose("flowstate.db*", "broker/*", "broker.json")
    assert "the recovery login is open" in caplog.text
    assert not fleet.admits(fleet.signer("a"))
    recovery = Login.for_recovery(fleet.key).signer
    guest = fleet.client(recovery)
    assert subscribe_to_everything(guest, fleet, fleet.signer("a")) == len(guest.errors)
    device.sync()
    assert fleet.aggregator.flow("log").get()["n"] == 1
    assert guest.messages.empty()
    fleet.configure(None, "--recover", "off")
    assert guest.ended.wait(20)


def test_a_damaged_roster_is_reported_and_the_broker_keeps_its_logins(fleet, caplog):
    device = fleet.device("a")
    device.sync()
    (fleet.folder / "broker.json").write_text("{")
    wait_until(lambda: "broker.json is damaged" in caplog.text)
    device.sync()
    assert not fleet.admits(None)
