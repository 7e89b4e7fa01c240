"""The y-websocket server, with the real `yjs` and `y-websocket` as its clients."""

import os
import random
import time
from contextlib import ExitStack, closing

import pytest
from direct_network import DirectFleet
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from yjs_editors import JsEditor, eventually, node_process

from flowstate.edge import InvalidValue, NetworkError, Text
from flowstate.inspector import create_app
from flowstate.integrations.yjs import YjsApp, serve

TOKEN, READ_TOKEN = "a/token=for+writing", "a-token-for-reading"
PLAN = "1. Fly to 東京 🛫 on Monday\n2. Book a hotel for 120 euros\n3. Come home 🏠\n"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with node_process(tmp_path_factory.mktemp("node")) as process:
        yield process


class Site(ExitStack):
    def __init__(self, folder, node):
        super().__init__()
        self.node, self.port = node, 0
        self.fleet = self.enter_context(closing(DirectFleet(folder)))
        self.replica = self.fleet.device("desk")
        self.flow = self.replica.flow("trip")
        self.flow.update({"plan": Text(PLAN)})
        self.server = self.enter_context(ExitStack())
        self.start()

    def start(self, flows=None):
        app = YjsApp(flows or self.replica, TOKEN, read_token=READ_TOKEN, origins=["http://localhost:5173"])
        self.url = self.server.enter_context(serve(app, port=self.port))
        self.port = int(self.url.rpartition(":")[2])

    def restart(self, flows=None):
        self.server.close()
        self.start(flows)

    def editor(self, room="trip/plan", token=TOKEN):
        editor = JsEditor(self.node, self.url, room, token)
        self.callback(editor, "provider.destroy(); doc.destroy()")
        editor.connect()
        return editor

    def socket(self, token=TOKEN, **options):
        headers = {"Authorization": f"Bearer {token}"}
        return connect(f"{self.url}/trip/plan", additional_headers=headers, proxy=None, **options)

    def plan(self):
        return self.flow.peek().get("plan")

    def agent(self, old, new, flow=None):
        flow = flow or self.flow
        flow.update({"plan": Text(flow.get()["plan"].replace(old, new))})

    def sides(self):
        return sorted(side.value for side in self.flow.peek().conflicts.get(("plan",), []))

    def agree(self, text, *editors):
        for read in self.plan, *(editor.text for editor in editors):
            eventually(read, text)
        assert self.sides() == []

    def served(self):
        """The bytes that a new client is given."""
        with self.socket() as socket:
            socket.recv()
            socket.send(b"\0\1\2\0\0")
            return socket.recv()


@pytest.fixture
def site(tmp_path, node):
    with Site(tmp_path, node) as site:
        yield site


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(30)
    return closed.value.rcvd.code


def test_a_burst_of_keys_is_one_signed_update_on_the_state_that_the_editor_had(site):
    ann, bob, had = site.editor(), site.editor(), site.flow.get().id
    assert ann.text() == PLAN
    ann.type(" with 👩‍👩‍👧 é", after="🛫")
    site.agree(PLAN.replace("🛫", "🛫 with 👩‍👩‍👧 é"), ann, bob)
    node, *more = site.flow.history(since=had)
    assert len(more) <= 1  # a busy machine can make a pause
    assert (node.author, node.origin, list(node.parents)) == ("desk", "user", [had])
    assert site.flow.verify() == 2 + len(more)


def test_an_agents_edits_arrive_around_the_cursor_and_cursors_are_shared(site):
    ann = site.editor()
    ann.put_cursor("tel for")
    ann("provider.awareness.setLocalState({name: 'Ann', cursor})")
    edited = "0. Pack 🧳\n" + PLAN.replace("Book", "Find 🔎").replace("120", "135").replace("🏠", "🏡")
    site.flow.update({"plan": Text(edited)})
    site.agree(edited, ann)
    assert ann.after_cursor() == edited[edited.index("tel for") :]
    bob = site.editor()
    eventually(
        lambda: bob("!!(editor.cursor = [...provider.awareness.getStates().values()].find(s => s.name)?.cursor)")
    )
    assert bob.after_cursor() == ann.after_cursor()
    assert len(site.flow.history()) == 2


@pytest.mark.parametrize("restart", [False, True])
def test_editors_that_were_offline_neither_double_the_text_nor_lose_an_edit(site, restart):
    ann, bob = site.editor(), site.editor()
    ann.disconnect()
    site.agent("Monday", "Friday")  # Bob's document has these words, and Ann's will be given them anew
    eventually(lambda: "Friday" in bob.text())
    if restart:
        bob.disconnect()
        site.restart()
    ann.type("4. Sleep 😴\n", after="🏠\n")
    ann.put_cursor("Sleep")
    bob.replace("hotel", "room")
    site.agent("Come", "Go")
    newcomer = site.editor()
    ann.connect()
    bob.connect()
    expected = PLAN.replace("Monday", "Friday").replace("hotel", "room").replace("Come", "Go") + "4. Sleep 😴\n"
    site.agree(expected, ann, bob, newcomer)
    assert ann.after_cursor() == "Sleep 😴\n"
    bob.type("!", after="euros")
    site.agree(expected.replace("euros", "euros!"), ann, bob, newcomer)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))))
def test_three_typists_and_an_agent_lose_no_key_through_disconnects_and_restarts(site, seed):
    rng, typed = random.Random(seed), [""] * 4

    def expected():
        return "".join(f"{n}:{line} end{n}\n" for n, line in enumerate(typed))

    site.flow.update({"plan": Text(expected())})
    editors = [site.editor() for _ in range(3)]
    for step in range(100):
        n, luck = rng.randrange(3), rng.random()
        if luck < 0.7:
            typed[n] += (key := rng.choice("ab😀 "))
            editors[n](f"text.insert(text.toString().indexOf(' end{n}'), '{key}')")
        elif luck < 0.8:
            typed[3] += f" w{step}"
            site.agent(" end3", f" w{step} end3")
        elif luck < 0.98:
            editors[n]("provider.disconnect()" if luck < 0.85 else "provider.connect()")
        else:
            site.restart()
        time.sleep(rng.choice([0, 0, 0.01, 0.1]))
    for editor in editors:
        editor.connect()
    site.agree(expected(), *editors)


def test_a_rewind_reaches_the_editor_which_types_on(site):
    ann, start = site.editor(), site.flow.base
    ann.replace("120", "135")
    eventually(lambda: "135" in site.flow.get()["plan"])
    site.flow.rewind(start)
    eventually(ann.text, PLAN)
    ann.replace("Come", "Go")
    site.agree(PLAN.replace("Come", "Go"), ann)


def test_a_cursor_stays_in_words_that_another_editor_was_given_anew_after_a_restart(site):
    ann, bob = site.editor(), site.editor()
    ann.disconnect()
    bob.type(" very very soon", after="home")
    site.agree(expected := PLAN.replace("home", "home very very soon"), bob)
    bob.disconnect()
    site.restart()
    ann.connect()
    for editor in ann, bob:
        editor("editor.cursors = Array.from(text, (_, at) => Y.createRelativePositionFromTypeIndex(text, at)); 0")
    bob.connect()
    bob.type("!", after="🏠\n")
    site.agree(expected + "!", ann, bob)
    for editor in ann, bob:
        assert editor("cursors.every((one, at) => Y.createAbsolutePositionFromRelativePosition(one, doc).index == at)")


def test_a_restart_under_an_idle_editor_writes_nothing(site):
    ann = site.editor()
    site.restart()
    site.agent("120", "135")
    site.agree(PLAN.replace("120", "135"), ann)
    assert len(site.flow.history()) == 2


def test_typing_goes_on_from_saves_that_the_editor_never_heard_of(site):
    ann = site.editor()
    ann.delay()
    ann.type("4. Sle", after="🏠\n")
    eventually(site.plan, PLAN + "4. Sle")
    ann.replace("Come ", "")
    eventually(site.plan, PLAN.replace("Come ", "") + "4. Sle")
    ann.disconnect()
    ann("editor.late = null")
    site.restart()
    ann.type("ep", after="Sle")
    ann.connect()
    site.agree(PLAN.replace("Come ", "") + "4. Sleep", ann)


def test_stopping_saves_the_burst_under_way(site):
    ann, bob = site.editor(), site.editor()
    ann.replace("120", "99")
    ann("provider.awareness.setLocalState({typed: true})")  # it is passed on at once, and follows the keys
    eventually(lambda: bob("[...provider.awareness.getStates().values()].some(state => state.typed)"))
    site.server.close()
    assert site.plan() == PLAN.replace("120", "99")


def test_a_conflict_with_a_device_that_was_offline_is_shown_and_not_typed_over(site):
    site.replica.sync()
    robot = site.fleet.device("robot")
    away = robot.flow("trip")
    robot.sync()
    site.agent("120", "135", away)
    ann = site.editor()
    ann.replace("120", "150")
    eventually(site.plan, mine := PLAN.replace("120", "150"))
    robot.sync()
    site.replica.sync()
    eventually(lambda: bool(ann.conflict()))
    theirs, seen = PLAN.replace("120", "135"), ann.conflict()
    assert {side["author"]: side["text"] for side in seen["sides"]} == {"desk": mine, "robot": theirs}
    assert ann.text() == mine
    ann.replace("Monday", "Friday")
    eventually(site.sides, sorted([mine.replace("Monday", "Friday"), theirs]))
    ann.replace("150", "140")
    ann(f"status.set('resolve', '{seen['id']}')")
    site.agree(settled := mine.replace("Monday", "Friday").replace("150", "140"), ann)
    eventually(ann.conflict, None)
    site.replica.sync()
    robot.sync()
    assert away.get()["plan"] == settled


def test_an_offline_edit_of_a_word_that_changed_is_a_conflict_that_displaces_nobody(site):
    ann, bob = site.editor(), site.editor()
    ann.disconnect()
    ann.replace("20", "50")
    bob.replace("120", "135")
    eventually(site.plan, theirs := PLAN.replace("120", "135"))
    ann.connect()
    assert site.sides() == [theirs, mine := PLAN.replace("120", "150")]
    eventually(lambda: bool(ann.conflict() and bob.conflict()))
    assert (ann.text(), bob.text()) == (mine, theirs)


@pytest.mark.parametrize("same_word", [False, True])
def test_keys_that_cross_an_agents_edit_on_a_slow_link_are_not_mixed_into_it(site, same_word):
    ann = site.editor()
    ann.delay()
    site.agent("120", "135")
    eventually(lambda: ann("late.length >= 2"))
    ann.replace(*(("20", "50") if same_word else ("Monday", "Friday")))
    ann.deliver()
    if same_word:
        eventually(site.sides, [PLAN.replace("120", "135"), mine := PLAN.replace("120", "150")])
        eventually(ann.text, mine)
    else:
        site.agree(PLAN.replace("120", "135").replace("Monday", "Friday"), ann)


def test_erased_text_leaves_the_document_and_no_editor_brings_it_back(site):
    ann, idle, busy = site.editor(), site.editor(), site.editor()
    ann.type(" PIN-4711", after="euros")
    site.agree(PLAN.replace("euros", "euros PIN-4711"), idle, busy)
    idle.disconnect()
    busy.disconnect()
    busy.replace("Come", "Go")
    assert b"PIN-4711" in site.served()
    site.flow.erase("PIN-4711")
    assert b"PIN-4711" not in site.served()
    eventually(ann.text, "")
    site.restart()
    idle.connect()
    busy.connect()
    assert idle.text() == ""
    code, reason = busy.closed()
    assert code == 4410 and "erased" in reason and "Go home" in busy.text()
    assert site.plan() is None and b"PIN-4711" not in site.served()
    idle.type("Anew", after="")
    site.agree("Anew", ann, idle)


def test_an_editor_that_cuts_an_emoji_in_two_keeps_what_yjs_makes_of_it(site):
    ann, bob = site.editor(), site.editor()
    ann("text.delete(text.toString().indexOf('🏠') + 1, 1)")
    site.agree(PLAN.replace("🏠", "\ufffd"), ann, bob)


@pytest.mark.parametrize(
    "code",
    ["text.format(0, 2, {bold: true})", "doc.getText('other').insert(0, 'x')", "status.set('a', new Y.Map()); 0"],
)
def test_what_could_not_be_saved_is_refused_and_the_others_go_on(site, code):
    ann, bob = site.editor(), site.editor()
    ann(code)
    assert ann.closed() == [4422, "only plain text in getText('text'), and strings in getMap('flowstate'), can be kept"]
    bob.replace("120", "99")
    site.agree(PLAN.replace("120", "99"), bob)


def test_a_reader_follows_and_cannot_write_even_offline(site):
    readers = [site.editor(token=READ_TOKEN) for _ in range(3)]
    site.restart()
    site.agent("120", "135")
    site.agree(PLAN.replace("120", "135"), *readers)
    readers[0].replace("Come", "")
    readers[1].disconnect()
    readers[1].replace("Come", "Go")
    readers[1].connect()
    assert [reader.closed()[0] for reader in readers[:2]] == [4403, 4403]
    site.agree(PLAN.replace("120", "135"), readers[2])


def test_rooms_name_a_flow_and_a_path(site):
    other = site.replica.flow("a/b é")
    other.update({"n": 1})
    site.editor("a%2Fb%20%C3%A9/notes/today").type("Hi", after="")
    eventually(lambda: other.get().get("notes"), {"today": "Hi"})
    codes = [site.editor(room).closed()[0] for room in ("none/plan", "trip", "a%2Fb%20%C3%A9/n")]
    assert codes == [4404, 4404, 4422] and "none" not in site.replica.flows()


def test_an_aggregator_can_be_served(site):
    site.replica.sync()
    site.restart(site.fleet.cloud.flow)
    site.editor().replace("120", "99")
    eventually(lambda: site.replica.sync() and site.plan(), PLAN.replace("120", "99"))


def test_it_needs_the_token_and_a_page_of_its_own_site(site):
    assert site.url.startswith("ws://127.0.0.1:")
    stranger = site.editor(token="x" * 20)
    assert (stranger.closed()[0], stranger.text()) == (4401, "")
    for origin in site.url.replace("ws", "http"), "http://localhost:5173":
        with site.socket(origin=origin) as socket:
            assert socket.recv() == b"\0\0\1\0"
    for origin in "http://localhost:1", "null":
        with pytest.raises(InvalidStatus, match="403"), site.socket(origin=origin):
            pass
    rebound = JsEditor(site.node, site.url, "trip/plan", TOKEN, {"Host": "a.example", "Origin": "http://a.example"})
    site.callback(rebound, "provider.destroy(); doc.destroy()")
    eventually(lambda: rebound("editor.error"), "Unexpected server response: 403")
    for options in {"token": "short"}, {"token": TOKEN, "origins": "http://localhost"}:
        with pytest.raises(InvalidValue):
            YjsApp(site.replica, **options)
    with pytest.raises(NetworkError, match="cannot listen"), serve(YjsApp(site.replica, TOKEN), port=site.port):
        pass


def test_bad_bytes_close_only_the_connection_that_sent_them(site):
    ann = site.editor()
    cases = [
        ("words", 4400),
        (b"\0\2\5" + random.Random(1).randbytes(4), 4400),
        (b"\1\5\1\1\1\1{", 4400),
        (b"\0\2\5\xff\xff\xff\xff\x0f", 4413),
        (b"\0\2\x81\x80\x80\x02" + bytes((4 << 20) + 1), 4413),
    ]
    for message, code in cases:
        with site.socket() as socket:
            socket.send(b"\0\1\2\0\0")
            socket.send(message)
            assert close_code(socket) == code
    ann.replace("120", "99")
    site.agree(PLAN.replace("120", "99"), ann)


def test_it_can_be_mounted_below_a_path(site):
    outer = create_app(site.replica, TOKEN)
    outer.mount("/yjs", YjsApp(site.replica, TOKEN))
    with serve(outer) as url:
        site.url = f"{url}/yjs"
        site.editor().replace("120", "99")
        eventually(site.plan, PLAN.replace("120", "99"))
        assert site.editor(token="x" * 20).closed()[0] == 4401
