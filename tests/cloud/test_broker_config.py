"""`flowstate cloud broker-config`, and the nats-servers that an operator runs from what it writes."""

import stat
import subprocess

import inside
import pytest
from commands import Background, attempt, refused, run
from secured import SecuredFleet
from servers import NatsServer, accepts, free_broker_port, wait_until

from flowstate.cloud.broker.config import logins_config
from flowstate.cloud.broker.folder import BrokerFolder, Needs
from flowstate.cloud.broker.roster import Roster
from flowstate.proto.errors import NetworkError
from flowstate.sync.nats.address import embed_ca
from flowstate.sync.nats.login import nkey


@pytest.fixture
def fleet(tmp_path):
    with SecuredFleet(tmp_path) as fleet:
        yield fleet


def openssl(folder, name, *options):
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    command += f" -keyout {name}.key -out {name}.pem"
    subprocess.run([*command.split(), *options], check=True, capture_output=True, cwd=folder)


def issue(folder, name):
    openssl(folder, name, "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    return ["--cert", folder / f"{name}.pem", "--key", folder / f"{name}.key"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_fleet_with_no_device_admits_nobody_but_its_aggregator(fleet):
    assert fleet.configure("nats")["needs"] == "start"
    fleet.run_server("nats/nats.conf", fleet.ports[0])
    assert fleet.admits(fleet.aggregator.host.signer) and not fleet.admits(None)
    assert fleet.configure("nats")["needs"] == "nothing"
    out = fleet.root / "nats"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())} == {0o700, 0o600}


def test_a_server_whose_logins_are_empty_or_cut_short_does_not_start(fleet):
    fleet.configure("nats")
    path = fleet.root / "nats/logins.conf"
    text = path.read_text()
    for size in (0, text.index("[") + 1, text.index("{")):
        path.write_text(text[:size])
        with pytest.raises(AssertionError, match="did not start"), NatsServer(config=fleet.root / "nats/nats.conf"):
            pass


def test_a_key_with_two_roles_is_listed_once(fleet):
    key = bytes(range(32))
    roster = Roster(devices=frozenset([key, fleet.key]), invitations=frozenset([(key, 0)]))
    text = logins_config(fleet.aggregator.host.signer, roster, with_sites=True)
    assert (text.count(nkey(key)), text.count(nkey(fleet.key))) == (1, 1)


def test_watching_carries_enrolment_and_revocation_to_a_running_server_and_no_name_into_its_files(fleet):
    name = '"}] no_auth_user: $HOME #EVIL'
    fleet.configure("nats EVIL")
    server = fleet.run_server("nats EVIL/nats.conf", fleet.ports[0])
    fleet.serve()
    token = fleet.aggregator.invite(["EVIL*"])
    flag = fleet.root / "failed once"
    reload = f"test -e '{flag}' && kill -HUP {server.pid} || ! touch '{flag}'"
    arguments = "cloud", "broker-config", fleet.folder, fleet.root / "nats EVIL", "--watch", "--reload", reload
    with Background(fleet.root / "watch", *arguments) as watch:
        fleet.device(name, token).sync()
        assert "ended with status 1; trying again" in watch.err
        client = fleet.client(fleet.signer(name))
        fleet.configure("site", "--site", name, "--nats", "tls://127.0.0.1:1")
        for folder in ("nats EVIL", "site"):
            assert not any(b"EVIL" in data for data in contents(fleet.root / folder).values())
        assert not client.ended.is_set()
        fleet.aggregator.revoke(name)
        assert client.ended.wait(20)
        assert watch.stop() == 0


def test_a_watcher_reloads_even_if_somebody_else_wrote_the_change_first(fleet):
    folder = BrokerFolder(fleet.aggregator, fleet.root / "nats", fleet.url)
    folder.refresh()
    fleet.aggregator.invite()
    fleet.configure("nats")
    assert (folder.refresh(), folder.refresh()) == (Needs.RELOAD, Needs.NOTHING)


def test_with_leaves_a_new_site_takes_a_reload_and_a_removed_one_a_restart(fleet):
    fleet.configure("nats")
    assert fleet.configure("nats", "--leaves")["needs"] == "restart"
    hub, port = fleet.run_server("nats/nats.conf", fleet.ports[0]), free_broker_port()
    fleet.serve()
    token = fleet.aggregator.invite(nats=f"tls://127.0.0.1:{port}")
    fleet.configure("depot", "--site", "depot", "--nats", f"tls://127.0.0.1:{port}")
    assert fleet.configure("nats", "--leaves", "--reload", f"kill -HUP {hub.pid}")["needs"] == "reload"
    fleet.run_server("depot/nats.conf", port)
    fleet.device("a", token)
    assert fleet.configure("nats", "--leaves", "--remove-site", "depot")["needs"] == "restart"


def test_a_generated_cluster_carries_a_fleet_past_the_loss_of_any_two_servers(tmp_path):
    with SecuredFleet(tmp_path, servers=3) as fleet:
        token = fleet.aggregator.invite()
        configs = fleet.configure("nats")["configs"]
        servers = [fleet.run_server(*pair) for pair in zip(configs, fleet.ports, strict=True)]
        fleet.serve()
        own = inside.connected_port(fleet.service)
        last = next(server for server in servers if server.port != own)
        device = fleet.device("a", token, nats=f"tls://127.0.0.1:{last.port}")  # so it crosses a route
        fleet.configure("nats", "--reload", "kill -HUP " + " ".join(str(server.pid) for server in servers))
        device.sync()
        for server in servers:
            if server is not last:
                server.kill()
        device.flow("log").update({"n": 1})
        device.sync()
        assert fleet.aggregator.flow("log").get()["n"] == 1


@pytest.mark.parametrize("trust", ["url", "system"])
def test_a_certificate_of_ones_own_is_trusted_through_the_token_or_the_system(tmp_path, monkeypatch, trust):
    openssl(tmp_path, "ca")
    flags = issue(tmp_path, "own")
    suffix = embed_ca(f"?ca={tmp_path}/ca.pem") if trust == "url" else ""
    with SecuredFleet(tmp_path, suffix=suffix) as fleet:
        token = fleet.aggregator.invite()
        fleet.configure("nats", *flags)
        server = fleet.run_server("nats/nats.conf", fleet.ports[0])
        if trust == "system":
            with pytest.raises(NetworkError, match="certificate verify failed"):
                fleet.device("early", token, timeout=0.5)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        else:
            (tmp_path / "ca.pem").unlink()
        fleet.serve()
        device = fleet.device("a", token)
        fleet.configure("nats", *flags, "--reload", f"kill -HUP {server.pid}")
        device.sync()


def test_an_authority_in_the_url_shuts_out_the_fleets_own(fleet):
    openssl(fleet.root, "ca")
    token = fleet.aggregator.invite(nats=embed_ca(f"{fleet.url}?ca={fleet.root}/ca.pem"))
    fleet.configure("nats")
    fleet.run_server("nats/nats.conf", fleet.ports[0])
    with pytest.raises(NetworkError, match="certificate verify failed"):
        fleet.device("a", token, timeout=0.5)


def test_a_renewed_certificate_is_taken_up_and_a_half_renewed_one_holds_nothing_up(fleet, caplog):
    openssl(fleet.root, "ca")
    _, certificate, _, key = issue(fleet.root, "own")
    folder = BrokerFolder(fleet.aggregator, fleet.root / "nats", fleet.url, certificate=(certificate, key))
    folder.refresh()
    (folder.path / "server.pem").chmod(0o640)
    before = contents(folder.path)
    issue(fleet.root, "new")
    (fleet.root / "new.pem").replace(certificate)
    fleet.aggregator.invite()
    assert folder.refresh() == Needs.RELOAD
    assert [name for name, data in contents(folder.path).items() if data != before[name]] == ["logins.conf"]
    assert "does not belong" in caplog.text
    (fleet.root / "new.key").replace(key)
    assert (folder.refresh(), folder.refresh()) == (Needs.RELOAD, Needs.NOTHING)
    assert (folder.path / "server.pem").read_bytes().startswith(certificate.read_bytes())
    assert stat.S_IMODE((folder.path / "server.pem").stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nats tls://me:secret@host", "leave the login out"),
        ("--nats tls://0.0.0.0", "not 0.0.0.0"),
        ("--nats tls://[fe80::1%eth0]", "no zone"),
        ("--nats tls://a:65000,tls://b:65000", "choose a lower one"),
        ('--listen a"b:1', "one HOST:PORT"),
        ("--listen a:1,b:2", "one HOST:PORT"),
        ("--listen 4222", "one HOST:PORT"),
        ("--nats tls://10.0.1:4222", "give a DNS name"),
        ("--key ca.key", "goes with --cert"),
        ("--cert missing.pem", "cannot read"),
        ("--cert ca.key", "no certificate"),
        ("--cert ca.pem", "no private key"),
        ("--nats tls://host?ca=ca.pem", "--cert and --key"),
        ("--site depot", "add --nats"),
        ("--site depot --nats tls://a --hub tls://b:65000", "choose a lower one"),
        ("--hub tls://a", "goes with --site"),
        ("--remove-site depot", "no site 'depot'"),
        ("--recover soon", "not a duration"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(fleet, monkeypatch, flags, cause):
    monkeypatch.chdir(fleet.root)
    openssl(fleet.root, "ca")
    roster = (fleet.folder / "broker.json").read_bytes()
    assert cause in (line := refused("cloud", "broker-config", fleet.folder, "nats", *flags.split()))
    assert "secret" not in line and not (fleet.root / "nats").exists()
    assert (fleet.folder / "broker.json").read_bytes() == roster


def test_it_never_overwrites_a_configuration_that_it_did_not_write(fleet):
    (fleet.root / "nats").mkdir()
    (fleet.root / "nats/nats.conf").write_text("port: 1\n")
    assert "not written by FlowState" in refused("cloud", "broker-config", fleet.folder, fleet.root / "nats")
    assert contents(fleet.root / "nats") == {"nats.conf": b"port: 1\n"}


def test_a_name_listens_on_every_interface_and_a_plain_url_gets_a_warning(fleet):
    result = attempt("cloud", "broker-config", fleet.folder, fleet.root / "nats", "--nats", "Bücher.invalid.:4222")
    assert result.status == 0 and "use tls://" in result.err
    assert 'listen: "0.0.0.0:4222"' in (fleet.root / "nats/nats.conf").read_text()


def test_init_with_listen_is_all_that_a_secured_fleet_takes(tmp_path):
    port = free_broker_port()
    assert "cannot connect to 0.0.0.0" in refused("cloud", "init", tmp_path / "fleet", "--listen", f"0.0.0.0:{port}")
    run("cloud", "init", tmp_path / "fleet", "--listen", f"localhost:{port}")
    with Background(tmp_path / "serve", "cloud", "serve", tmp_path / "fleet") as serve:
        run("join", tmp_path / "a", run("cloud", "invite", tmp_path / "fleet").strip(), "--name", "a")
        run("sync", tmp_path / "a")
        assert serve.stop() == 0
        assert "with TLS and logins" in serve.err and "WARNING" not in serve.err
    wait_until(lambda: not accepts(port))
