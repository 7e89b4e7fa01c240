import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat import chatter, user

from flowstate.edge import AsyncReplica, UsageError
from flowstate.memory import AsyncMemory, Memory, RepeatedCall


@pytest.fixture
def run(tmp_path):
    async def opened(main):
        async with AsyncReplica(tmp_path, durability="normal") as replica:
            await asyncio.wait_for(main(await replica.flow("agent")), 60)

    return lambda main: asyncio.run(opened(main))


def test_it_has_all_of_the_blocking_api():
    assert inspect.signature(AsyncMemory).parameters.keys() == inspect.signature(Memory).parameters.keys()
    for name in (name for name in dir(Memory) if not name.startswith("_") and name != "tool"):
        assert inspect.iscoroutinefunction(ours := getattr(AsyncMemory, name)), name
        assert inspect.signature(ours).parameters.keys() == inspect.signature(getattr(Memory, name)).parameters.keys()


def test_each_kind_of_memory_names_the_other(run, flow):
    async def main(awaited):
        with pytest.raises(UsageError, match="use AsyncMemory"):
            Memory(awaited)

    run(main)
    with pytest.raises(UsageError, match="needs an AsyncFlow"):
        AsyncMemory(flow)


def test_a_hook_that_awaits_its_own_memory_is_refused_and_does_not_hang(run):
    async def main(flow):
        async def validate(summary, steps):
            return await memory.recall(summary)

        memory = AsyncMemory(flow, validator=validate)
        await memory.grow("look", "nothing")
        with pytest.raises(UsageError, match="waiting for it"):
            await memory.compress("Looked.")
        assert len(await memory.steps()) == 2

    run(main)


def test_hooks_may_be_coroutines_and_restore_may_use_the_memory(run):
    async def summarise(request):
        assert threading.current_thread() is threading.main_thread()
        return f"Did {request.goal}."

    async def refuse(summary, steps):
        return ["too vague"]

    async def embed(texts):
        return [[1.0, float("Kyoto" in text or "Japan" in text) * 9] for text in texts]

    async def main(flow):
        async def restore(revision):
            await memory.add(user(f"Cancelled {revision.abandoned[0].output}."))

        memory = AsyncMemory(flow, summariser=summarise, embedder=embed, restore=restore)
        await memory.begin("the booking")
        await memory.grow("book Kyoto", "HB-48213", side_effects=True)
        assert (await memory.compress()).note == "Did the booking."
        assert "Kyoto" in (await memory.recall("Japan"))[0].step.text
        assert await memory.maintain(on_failure="revise", validator=refuse) == ["too vague"]
        assert (await memory.context()).messages[-1] == user("Cancelled HB-48213.")
        with pytest.raises(UsageError, match="await"):
            memory.blocking.compress()

    run(main)


def test_tools_are_awaited_and_replayed_in_their_run(run):
    made = []

    def plain(city):
        made.append(threading.current_thread() is threading.main_thread())
        return len(made)

    async def awaited(city):
        return plain(city)

    async def work(memory):
        keyed = memory.tool(side_effects=False)(plain).with_key("k")
        return [await memory.tool(plain)("Rome"), await memory.tool(awaited)("Rome"), await keyed("Rome")]

    async def main(flow):
        assert await work(AsyncMemory(flow, run="r")) == await work(AsyncMemory(flow, run="r")) == [1, 2, 3]
        with pytest.raises(RepeatedCall):
            await work(AsyncMemory(flow))

    run(main)
    assert made == [False, True, False]


def test_calls_that_wait_for_a_summariser_leave_the_loop_and_its_pool_free(run):
    async def main(flow):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        waiting, answer = asyncio.Event(), asyncio.Event()

        async def summarise(request):
            waiting.set()
            await answer.wait()
            return await asyncio.to_thread(str, "Small talk.")

        async def look():
            return "seen"

        memory = AsyncMemory(flow, summariser=summarise)
        adding = asyncio.create_task(memory.extend(chatter(70)))
        await waiting.wait()
        calls = memory.tool(look)(), memory.tool(name="plain")(lambda: "seen")(), memory.context()
        queued = asyncio.gather(adding, *calls)
        assert "memory" not in await flow.peek()
        answer.set()
        assert (await queued)[1:3] == ["seen", "seen"] and len(await memory.messages()) == 74

    run(main)
