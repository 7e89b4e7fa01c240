import re

import numpy
from commands import Background, run
from playwright.sync_api import expect
from servers import accepts, free_port, wait_until

from flowstate.edge import Append, Increment, Replica
from flowstate.memory import Memory

MARKUP = '<img src=x onerror=alert(1)><script>alert(2)</script>"'


def enter(page, api, fragment=""):
    page.goto(f"{api.url}#token={api.token}")
    expect(page.get_by_role("region", name="Flows")).to_be_visible()
    if fragment:
        page.goto(api.url + fragment)


def selected(page):
    return page.get_by_role("option", selected=True)


def test_the_demos_conflict_is_resolved_and_reaches_a_device(page, tmp_path):
    demo, port = tmp_path / "demo", free_port()
    with Background(tmp_path / "demo-run", "demo", "--keep", demo) as playing:
        assert playing.process.wait(120) == 0, playing.err
    with (
        Background(tmp_path / "serve", "cloud", "serve", demo / "cloud", "--http", f"127.0.0.1:{port}") as service,
        Replica(demo / "phone") as phone,
    ):
        service.expect("--token")
        wait_until(lambda: accepts(port), timeout_s=60, what="the service to listen")
        token, trip = run("ui", demo / "cloud", "--token").strip(), phone.flow("trip")
        phone.start_sync()
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("region", name="Devices").locator("tbody .name")).to_have_text(["laptop", "phone"])

        page.get_by_role("region", name="Flows").get_by_role("link", name="trip").click()
        expect(page.get_by_role("option")).to_have_count(len(trip.history()))
        expect(page.get_by_role("option").filter(has_text="abandoned")).to_contain_text('"car"')
        page.get_by_role("link", name="1 conflict").click()
        expect(page.locator(".candidate").filter(has_text="phone")).to_contain_text("Casa Azul")
        page.locator(".candidate").filter(has_text="Miramar").get_by_label("laptop").check()
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_text("No open conflicts")).to_be_visible()

        wait_until(lambda: not trip.peek().conflicts, timeout_s=30, what="the resolution to reach the phone")
        assert trip.get()["hotel"] == {"name": "Miramar", "nights": 3}
        assert trip.history()[-1].author == "cloud" and phone.verify() >= 9

        page.locator(".notice").get_by_role("link").click()
        expect(page.get_by_text("✓ Verified")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Snapshot").click()
        run("check", download.value.path(), "--fleet", phone.status().fleet)

        trip.update({"spent": Increment(7)})
        expect(page.get_by_role("option").first).to_contain_text("spent += 7")
        assert token not in service.out + service.err


def test_signing_in_keeps_the_link_and_an_outage_is_shown(page, replica, tmp_path):
    node = replica.flow("a/b c").update({"k": "v"})
    with Background(tmp_path / "ui", "ui", tmp_path / "alone", "--http", "0") as ui:
        ui.expect("To sign in")
        token, url = run("ui", tmp_path / "alone", "--token").strip(), re.search(r"http://\S+", ui.out)[0]
        page.goto(f"{url}#/flow?flow=a%2Fb+c&node={node[:8]}")
        page.get_by_label("Token").fill("a-token-of-another-folder")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this folder's token")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(selected(page)).to_contain_text('k = "v"')
        assert ui.stop() == 0 and token not in ui.out and ui.err == ""
        expect(page.get_by_text("Reconnecting")).to_be_visible()
        expect(selected(page)).to_be_visible()


def test_a_long_history_is_stepped_through_and_only_its_visible_rows_are_drawn(page, api, replica):
    flow = replica.flow("f")
    ids = [flow.update({"n": n}, checkpoint=n % 500 == 0) for n in range(2000)]
    enter(page, api, "#/flow?flow=f&tab=state")
    expect(page.get_by_role("option").first).to_contain_text("n = 1999")
    for keys, n in (("jjj", 1997), ("k", 1998), (["End"], 0), ("kk", 2), ("p", 1)):
        for key in keys:
            page.keyboard.press(key)
        expect(selected(page).locator(".summary")).to_have_text(f"n = {n}")
        expect(selected(page)).to_be_in_viewport()
        expect(page.locator(".panel .value")).to_have_text(str(n))
    assert page.get_by_role("option").count() < 40 and api.token not in page.url

    page.keyboard.press("m")
    page.keyboard.press("/")
    page.keyboard.type(f"{ids[1234][:8]}\n3")
    expect(page.locator(".change .value")).to_have_text(["1", "1234"])
    page.reload()
    expect(page.locator(".change .value")).to_have_text(["1", "1234"])
    expect(selected(page)).to_be_in_viewport()

    place = selected(page).bounding_box()
    for n in range(100):
        flow.update({"more": n})
    expect(selected(page)).to_have_attribute("aria-setsize", "2100")
    assert selected(page).bounding_box() == place and "n = 1234" in selected(page).inner_text()

    page.get_by_role("link", name="Present").click()
    page.keyboard.press("f")
    expect(page.locator(".summary")).to_have_text(["more = 99", "n = 1500", "n = 1000", "n = 500", "n = 0"])
    page.get_by_role("button", name="499 steps").last.click()
    expect(page.get_by_role("option").first).to_have_attribute("aria-setsize", "504")

    page.keyboard.press("2")
    page.get_by_role("button", name="Plot n").click()
    expect(page.locator(".chart")).to_contain_text("150 of 2,100 nodes")
    page.locator(".chart .point").first.click(force=True)
    expect(selected(page).locator(".summary")).to_have_text("n = 0")


def test_markup_stays_text_in_every_view(page, fleet, inspect):
    device, api = fleet.device(MARKUP), inspect(fleet.cloud)
    flow, other = device.flow(MARKUP), device.flow(MARKUP)
    flow.update(
        {MARKUP: MARKUP, "list": Append(MARKUP), "tensor": numpy.array([MARKUP[:20]])}, meta={"tool": {"name": MARKUP}}
    )
    other.update({MARKUP: {MARKUP: "other"}})
    flow.branch(MARKUP)
    Memory(flow).add({"role": "user", "content": MARKUP})
    device.sync()

    def shows_it_as_text(where):
        expect(page.locator(where).first).to_contain_text(MARKUP[:20])
        assert page.locator("main img, main script, .crumbs img").count() == 0

    enter(page, api)
    for where in (".trouble", "[aria-label=Devices]", "[aria-label=Flows]"):
        shows_it_as_text(where)
    page.get_by_role("region", name="Flows").get_by_role("link").click()
    for where in (".crumbs", ".graph", ".lanes", ".tensor"):
        shows_it_as_text(where)
    for key, where in (("3", ".change"), ("4", ".step"), ("5", ".bar:has(#budget) + .step")):
        page.keyboard.press(key)
        shows_it_as_text(where)
    page.get_by_role("option").filter(has_text="list +").click()
    page.keyboard.press("1")
    shows_it_as_text(".facts dd code:not(.dim)")
    page.locator(".about a").click()
    shows_it_as_text(".candidate")
    page.get_by_label("Another value, as JSON").fill("12345678901234567890.0")
    page.get_by_role("button", name="Resolve").click()
    expect(page.get_by_text("No open conflicts")).to_be_visible()
    assert repr(fleet.cloud.flow(MARKUP).get()[MARKUP]) == "1.2345678901234567e+19"


def test_the_first_page_is_live_long_lists_unfold_and_wrong_links_are_explained(page, api, replica):
    enter(page, api)
    expect(page.get_by_text("No flows yet")).to_be_visible()
    for handle, value in [(replica.flow("late"), value) for value in "ab"]:
        handle.update({"k": value})
    expect(page.get_by_role("region", name="Open conflicts")).to_contain_text("late")
    page.get_by_label("Search flows").fill("early")
    expect(page.get_by_text("No flow matches")).to_be_visible()
    expect(page).to_have_url(re.compile("search=early"))
    replica.flow("late").update({"log": Append(*range(1000, 1500))})
    page.goto(f"{api.url}#/flow?flow=late")
    page.locator("summary").filter(has_text="500 items").click()
    for button, last in (("Show more", "1199"), ("Skip to the end", "1499")):
        page.get_by_role("button", name=button).click()
        expect(page.locator(".inside .value").last).to_have_text(last)
    for fragment, text in {
        "#/flow?flow=nope": "No such flow",
        "#/flow?flow=late&node=abcdef": "No such node",
        "#/conflicts?flow=late&branch=nope": "has no branch",
        "#/elsewhere": "no such page",
    }.items():
        page.goto(api.url + fragment)
        expect(page.locator("main")).to_contain_text(text)


def test_a_link_with_a_wrong_token_signs_nobody_out(page, api):
    enter(page, api)
    page.goto("about:blank")
    page.goto(f"{api.url}#token=from-another-site-or-an-old-link")
    expect(page.get_by_role("region", name="Flows")).to_be_visible()
