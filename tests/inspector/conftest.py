"""A real inspector on loopback, a client for its API, and headless Chromium."""

import http.client
import json
import shutil
from contextlib import ExitStack, closing
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
from commands import strict_json
from direct_network import DirectFleet
from playwright.sync_api import expect, sync_playwright

from flowstate.cloud.serving.http import listen, serving
from flowstate.edge import Replica
from flowstate.inspector import create_app

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 30_000


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return strict_json(self.body.decode())


class Client:
    token = "a-token-for-the-tests"

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/"

    def send(self, method, path, body=None, **headers):
        """A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json", **headers}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items() if v})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def ask(self, route, **parameters):
        given = {name: value for name, value in parameters.items() if value is not None}
        return self.send("GET", f"/api/{route}?{urlencode(given, doseq=True)}")

    def get(self, route, **parameters):
        reply = self.ask(route, **parameters)
        assert reply.status == 200, reply.body
        return reply.json

    def resolve(self, **resolution):
        return self.send("POST", "/api/resolutions", json.dumps(resolution))


@pytest.fixture
def inspect():
    with ExitStack() as stack:

        def start(holder, **options):
            listener = stack.enter_context(listen("0"))
            port = listener.getsockname()[1]
            stack.enter_context(serving(create_app(holder, Client.token, **options), listener))
            return Client(port)

        yield start


@pytest.fixture
def replica(tmp_path):
    with Replica(tmp_path / "alone", durability="normal", checkpoint_threshold=0) as replica:
        yield replica


@pytest.fixture
def api(replica, inspect):
    return inspect(replica)


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


@pytest.fixture(scope="module")  # while Playwright runs, its thread has an event loop and cannot start another
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "chromium is not on PATH: `make test` installs it"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test if a script throws, breaks the page's policy, opens a dialog or leaves loopback."""
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page
        assert faults == []
