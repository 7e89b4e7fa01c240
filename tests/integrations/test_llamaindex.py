import asyncio
import io
import random

import pytest
from llama_index.core.base.llms.types import (
    ChatMessage,
    CitableBlock,
    CitationBlock,
    DocumentBlock,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
)
from llama_index.core.storage.chat_store.base_db import MessageStatus
from llama_index.core.storage.chat_store.sql import SQLAlchemyChatStore
from llamaindex_script import booking, memory_on, run, texts
from sqlalchemy.ext.asyncio import create_async_engine

from flowstate.edge import Append, InvalidValue
from flowstate.integrations.llamaindex import FlowStateChatStore, FlowStateMemoryBlock

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # from LlamaIndex itself


@pytest.mark.parametrize("seed", range(2))
def test_the_store_behaves_as_the_sql_store_does(replica, seed, monkeypatch):
    monkeypatch.setattr("flowstate.integrations.llamaindex.store._PAGE", 3)

    async def compare():
        engine = create_async_engine("sqlite+aiosqlite:///:memory:")
        ours, oracle = FlowStateChatStore(replica), SQLAlchemyChatStore("chat", async_engine=engine)
        rng, statuses = random.Random(seed), [MessageStatus.ACTIVE, MessageStatus.ARCHIVED]
        try:
            for number in range(60):
                key, status, n = rng.choice("xy"), rng.choice(statuses), rng.randrange(4)
                new = [ChatMessage(f"{number}.{index} \0 é") for index in range(rng.randint(1, 4))]
                old = await oracle.get_messages(key, None)
                method, *arguments = rng.choice(
                    [
                        ("add_message", booking(), status),
                        ("add_messages", new, status),
                        ("add_messages", new),
                        ("set_messages", old[: rng.randint(0, len(old))] + new[:2], status),
                        ("delete_messages", rng.choice([None, *statuses])),
                        ("delete_oldest_messages", n),
                        ("archive_oldest_messages", n),
                        ("get_messages", status, n, rng.randrange(3)),
                        ("count_messages", status),
                    ]
                )
                assert await getattr(ours, method)(key, *arguments) == await getattr(oracle, method)(key, *arguments)
                for status in (None, MessageStatus.ACTIVE):
                    assert await ours.get_messages(key, status) == await oracle.get_messages(key, status)
                assert sorted(await ours.get_keys()) == sorted(await oracle.get_keys())
        finally:
            await engine.dispose()

    asyncio.run(compare())


def test_an_agent_stops_on_one_device_and_goes_on_from_another(fleet):
    fleet["b"].follow("trip")
    run(memory_on(fleet["a"]), "Book Rome.", booking(), "Done.")
    fleet.settle()
    seen = run(memory_on(fleet["b"]), "Which hotel?", "H-17.")
    assert texts(seen) == ["Book Rome.", None, "booked H-17 in Rome", "Done.", "Which hotel?"]
    assert seen[1].blocks == booking().blocks


def test_what_left_the_recent_history_reaches_the_model_on_another_device_through_the_block(fleet):
    def memory(name):
        block = FlowStateMemoryBlock(flow=fleet[name].flow("trip"), budget=300)
        return memory_on(fleet[name], token_limit=300, token_flush_size=50, memory_blocks=[block])

    here, there = memory("a"), memory("b")
    run(here, "Book Rome.", booking(), "Done.")
    run(here, "Anything else?", "Be careful, for the breakfast room shuts rather early on holidays.")
    for day in range(10):
        run(here, "And then?", f"On day {day} you walk about the old town, then rest. " + "You stroll and " * 18)
    fleet.settle()
    block, *recent = run(there, "When does breakfast end?", "Early.")
    assert "H-17" in block.content
    assert "related, from agent: Be careful, for the breakfast room" in block.content
    assert "H-17" not in str(texts(recent))
    assert block.role == "user"
    assert there.memory_blocks[0].memory.count_tokens(block.content) <= 300


def test_the_block_shrinks_when_asked_and_is_silent_when_empty(replica):
    async def check():
        block = FlowStateMemoryBlock(flow=replica.flow("trip"), budget=300)
        assert await block.aget([ChatMessage("Hello")]) == []
        await block.aput([ChatMessage(f"Order A-{number} is late.") for number in range(100)])
        whole = await block.aget()
        (shorter,) = await block.atruncate(whole, 100)
        assert 0 < block.memory.count_tokens(shorter.content) <= block.memory.count_tokens(whole[0].content) - 100
        assert await block.atruncate(whole, 300) is None

    asyncio.run(check())


def test_changes_made_apart_merge_without_conflicts(fleet):
    async def check():
        here, there = (FlowStateChatStore(fleet[name]) for name in "ab")
        fleet["b"].follow("trip")
        await here.add_messages("trip", [ChatMessage(text) for text in "123"])
        fleet.settle()
        fleet.partition(["a"], ["b", "cloud"])
        await here.archive_oldest_messages("trip", 2)
        await there.delete_oldest_messages("trip", 1)
        for store, name in ((here, "a"), (there, "b")):
            for number in "12":
                await store.add_message("trip", ChatMessage(name + number))
        fleet.heal()
        fleet.settle()
        active = texts(await here.get_messages("trip"))
        assert active in (["3", "a1", "a2", "b1", "b2"], ["3", "b1", "b2", "a1", "a2"])
        assert texts(await there.get_messages("trip", None)) == ["2", *active]

        await here.delete_messages("trip")
        await there.add_message("trip", ChatMessage("late"))
        fleet.settle()
        assert texts(await here.get_messages("trip", None)) == ["late"]
        assert fleet["a"].flow("trip").get().conflicts == {}

    asyncio.run(check())


def test_setting_a_longer_history_stores_only_what_is_new(replica):
    memory, history = memory_on(replica), [ChatMessage(text) for text in ("first", "second", "third")]
    memory.set(history[:2])
    memory.set(history)
    memory.set(history)
    _, node = replica.flow("trip").history()
    assert "third" in str(node.operations) and "first" not in str(node.operations)
    assert asyncio.run(memory.sql_store.delete_message("trip", 1)) == history[1]
    assert asyncio.run(memory.sql_store.delete_message("trip", 2)) is None
    assert texts(memory.get_all()) == ["first", "third"]


def test_attachments_are_stored_by_content_and_a_stored_path_is_never_read(replica, tmp_path):
    picture, memory = tmp_path / "map.png", memory_on(replica)
    picture.write_bytes(b"\x89PNG\r\n\x1a\n\xff")
    thinking = ThinkingBlock(content="Hm.", additional_information={"signature": "c2ln"})
    memory.put(ChatMessage(blocks=[ImageBlock(path=picture), DocumentBlock(data=b"%PDF\xff"), thinking]))
    picture.unlink()
    image, document, thought = memory.get_all()[0].blocks
    assert image.resolve_image().read() == b"\x89PNG\r\n\x1a\n\xff"
    assert (document.resolve_document().read(), thought) == (b"%PDF\xff", thinking)

    block = {"block_type": "document", "path": str(tmp_path / "private.txt")}
    replica.flow("trip").update({("chat", "log"): Append({"id": "x", "message": {"role": "user", "blocks": [block]}})})
    assert memory.get_all()[1].blocks[0].path is None


def test_bad_input_is_refused_and_nothing_is_written(replica):
    store = FlowStateChatStore(replica)
    for bad in ("hello", ChatMessage("x", additional_kwargs={"socket": object()})):
        with pytest.raises(InvalidValue):
            asyncio.run(store.add_messages("trip", [ChatMessage("fine"), bad]))
    with pytest.raises(InvalidValue, match="flow must be a Flow"):
        FlowStateMemoryBlock(flow=replica)
    assert replica.flows() == []
    replica.flow("other").update({"chat": "my own variable"})
    with pytest.raises(InvalidValue, match="other than a chat"):
        asyncio.run(store.add_message("other", ChatMessage("x")))
    assert asyncio.run(store.get_keys()) == []


def test_a_message_that_is_let_go_twice_is_in_the_block_once(fleet):
    def memory(name):
        block = FlowStateMemoryBlock(flow=fleet[name].flow("trip"))
        return memory_on(fleet[name], memory_blocks=[block], token_limit=40, token_flush_size=10), block

    def said(block):
        return [message["content"] for message in block.memory.messages() if "shared" in message["content"]]

    (a, block), (b, _) = memory("a"), memory("b")
    shared = [ChatMessage(f"shared {n}", role=("user", "assistant")[n % 2]) for n in range(4)]
    a.put_messages(shared)
    fleet.settle()
    for one in a, b:
        for _ in range(3):
            one.put_messages([ChatMessage("a long question " * 3), ChatMessage("its answer " * 3, role="assistant")])
    assert said(block) == texts(shared)
    fleet.settle()
    assert said(block) == texts(shared) and block.memory.context(5000).text.count("shared 0") == 1
    a.set(a.get_all())  # as `chat_history=` does: the old messages are recent again
    a.put_messages([ChatMessage("one more"), ChatMessage("yes", role="assistant")])
    assert said(block) == texts(shared)


def test_an_open_file_is_stored_by_content(replica):
    memory, content = memory_on(replica), b"\x89PNG\r\n\x1a\n\xff"
    memory.put(ChatMessage(blocks=[ImageBlock(image=io.BytesIO(content))]))
    assert memory.get_all()[0].blocks[0].resolve_image().read() == content


def test_the_block_keeps_the_words_of_sources_and_citations(replica):
    block, about = FlowStateMemoryBlock(flow=replica.flow("trip")), {"title": "Hotels", "source": "guide"}
    source = CitableBlock(content=[TextBlock(text="H-17 is full.")], **about)
    citation = CitationBlock(cited_content=TextBlock(text="H-9 is not."), additional_location_info={}, **about)
    asyncio.run(block.aput([ChatMessage(blocks=[source, citation])]))
    assert block.memory.messages()[0]["content"] == "H-17 is full.\nH-9 is not."


def test_a_message_deleted_here_and_made_active_there_stays_deleted(fleet):
    async def check():
        here, there = (FlowStateChatStore(fleet[name]) for name in "ab")
        fleet["b"].follow("trip")
        await here.add_message("trip", ChatMessage("old"), MessageStatus.ARCHIVED)
        fleet.settle()
        await here.delete_message("trip", 0)
        await there.set_messages("trip", [ChatMessage("old")])
        fleet.settle()
        assert await here.get_messages("trip") == await here.get_messages("trip", None) == await here.get_keys() == []

    asyncio.run(check())
