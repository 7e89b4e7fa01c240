from playwright.sync_api import expect
from shop_thread import FLOW, write_thread


def test_a_threads_turns_channels_and_changes_are_shown_at_any_node(page, replica, api):
    write_thread(replica)
    page.goto(f"{api.url}#token={api.token}")
    page.get_by_role("region", name="Flows").get_by_role("link", name=FLOW).click()
    details = page.get_by_role("region", name="Details")
    expect(details).to_contain_text("channels")
    details.get_by_role("link", name="Memory").click()
    expect(details.locator(".subgoal")).to_have_text(["Turn 1", "Turn 2"])
    expect(details.locator("article.step strong")).to_have_text(["user", "assistant", "tool", "assistant", "user"])
    expect(details.locator(".call")).to_have_text('price{"of": "margherita"}')
    expect(details.locator("article.step").last).to_contain_text("Buy it <img src=x")

    page.get_by_role("option").filter(has_text="step 2, checkpoint").click()
    expect(details.locator("article.step strong")).to_have_text(["user", "assistant", "tool"])
    details.get_by_role("link", name="Diff").click()
    expect(details.locator(".change").filter(has_text="channels.messages")).to_contain_text("price")


def test_the_api_follows_a_path_into_the_view_or_into_what_is_stored(replica, api):
    write_thread(replica)
    order = api.get("state/exact", flow=FLOW, path="channels.order")
    assert order == {"__class__": "shop_thread.Order", "pizza": "margherita", "count": 1}
    assert api.get("state", flow=FLOW, path="events")["size"] == 1
    steps = [point["value"] for point in api.get("series", flow=FLOW, path="step")["points"]]
    assert sorted(set(steps) - {None}) == list(range(-1, 6))
    written = [api.get(f"nodes/{node.id}", flow=FLOW)["steps"] for node in replica.flow(FLOW).history()]
    assert [step["text"] for steps in written for step in steps if step["role"] == "tool"] == ["9"]
