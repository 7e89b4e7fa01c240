import json
import stat

import pytest
from commands import refused, run, run_json

from flowstate.edge import UsageError
from flowstate.inspector import create_app, load_token


def test_every_route_but_health_needs_the_token(api, replica):
    replica.flow("secret-name").update({"x": 1})
    described = api.get("openapi.json")["paths"]
    routes = [(method.upper(), path) for path, methods in described.items() for method in methods if path != "/healthz"]
    assert ("GET", "/api/flows") in routes and ("POST", "/api/resolutions") in routes
    for method, path in [*routes, ("GET", "/api/openapi.json"), ("GET", "/docs")]:
        for wrong in (None, "Bearer", f"Bearer {api.token}x", f"Basic {api.token}", "Bearer é"):
            reply = api.send(method, f"{path}?flow=secret-name&token={api.token}", Authorization=wrong)
            assert (reply.status, reply.json["error"]) == (401, "Unauthorized"), (method, path, wrong)
    assert api.send("GET", "/healthz", Authorization=None).json == {"status": "ok"}
    assert api.send("GET", "/static/../access.py", Authorization=None).status == 404


def test_health_fails_with_the_database(api, replica):
    replica.close()
    assert api.send("GET", "/healthz", Authorization=None).status == 503


def test_every_reply_forbids_foreign_and_inline_scripts(api):
    for path in ("/", "/static/main.js", "/api/flows", "/api/nothing"):
        headers = api.send("GET", path).headers
        policy = headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert not any(name.lower().startswith(("access-control", "set-cookie")) for name in headers)
    assert api.send("GET", "/api/flows").headers["Cache-Control"] == "no-store"


def test_another_site_is_refused_even_with_the_token(api, replica):
    one, other = replica.flow("f"), replica.flow("f")
    one.update({"k": 1})
    other.update({"k": 2})
    body = json.dumps({"flow": "f", "state": one.get().id, "path": "k", "take": 0})
    for headers in ({"Origin": "http://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert api.send("POST", "/api/resolutions", body, **headers).status == 403
    assert one.get().conflicts
    assert api.send("POST", "/api/resolutions", body, Origin=api.url.rstrip("/")).status == 201


def test_on_loopback_only_known_host_names_are_answered(inspect, replica, monkeypatch):
    monkeypatch.setenv("FLOWSTATE_INSPECTOR_HOSTS", "One.example, two.example")
    api = inspect(replica, hosts=["proxy.example"])
    for host in ("localhost:1", "127.0.0.1", "[::1]:80", "proxy.example", "one.example:443", "TWO.example"):
        assert api.send("GET", "/api/flows", Host=host).status == 200, host
    for host in ("rebound.example", "127.0.0.1.rebound.example", "localhost.rebound.example:80", "a:b:c"):
        assert [api.send("GET", path, Host=host).status for path in ("/", "/api/flows")] == [421, 421], host


def test_a_large_body_is_refused_unread(api):
    assert api.send("POST", "/api/resolutions", Content_Length=str(2 << 20)).status == 413


def test_a_folder_keeps_its_token_private(tmp_path, monkeypatch, replica):
    token = load_token(tmp_path)
    assert load_token(tmp_path) == token != load_token(tmp_path / "alone")
    assert stat.S_IMODE((tmp_path / "inspector.token").stat().st_mode) == 0o600
    (tmp_path / "inspector.token").write_bytes(b"\xef\xbb\xbfchosen-in-an-editor\r\n")
    assert load_token(tmp_path) == "chosen-in-an-editor"
    (tmp_path / "inspector.token").write_text("\n")
    with pytest.raises(UsageError, match=r"inspector\.token must be"):
        load_token(tmp_path)
    monkeypatch.setenv("FLOWSTATE_INSPECTOR_TOKEN", "given-by-the-operator")
    assert load_token(tmp_path) == "given-by-the-operator"
    with pytest.raises(UsageError):
        create_app(replica, "")


def test_the_command_prints_the_token_when_asked(tmp_path, replica):
    folder = tmp_path / "alone"
    assert run("ui", folder, "--token") == f"{load_token(folder)}\n"
    assert run_json("ui", folder, "--token") == {"token": load_token(folder)}


def test_the_command_explains_mistakes(tmp_path, fleet, api):
    assert "does not exist" in refused("ui", tmp_path / "missing", "--token")
    assert not (tmp_path / "missing").exists()
    assert "--sync is for a device" in refused("ui", tmp_path / "cloud", "--sync")
    assert "HOST:PORT" in refused("ui", tmp_path / "cloud", "--http", "nowhere")
