"""How nats-py and nats-server behave where the transport relies on it or works around it.

When one of these fails after an upgrade, read sync/nats/connection.py again before changing the test.
"""

import asyncio
import inspect

import pytest
from nats import errors
from nats.aio.client import Client
from servers import free_port
from wire import BareClient

from flowstate.proto.limits import MAX_MESSAGE_BYTES


async def connect(url, problems=None):
    async def on_error(error):
        if problems is not None:
            problems.append(error)

    client = Client()
    await client.connect(
        url, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, pending_size=0, error_cb=on_error
    )
    return client


def test_without_reconnects_a_closed_port_fails_and_only_the_callback_gets_the_cause():
    problems = []
    with pytest.raises(errors.NoServersError):
        asyncio.run(connect(f"nats://127.0.0.1:{free_port()}", problems))
    assert isinstance(problems[0], ConnectionRefusedError)


def test_messages_pass_through_the_method_that_the_transport_overrides():
    parameters = list(inspect.signature(Client._process_msg).parameters)
    assert parameters == ["self", "sid", "subject", "reply", "data", "headers"]


def test_a_request_without_subscribers_gets_an_empty_503_and_a_full_message_fits(nats_server):
    async def main():
        client = await connect(nats_server.url)
        inbox = await client.subscribe("inbox")
        await client.publish("nobody", bytes(MAX_MESSAGE_BYTES), reply="inbox")
        answer = await inbox.next_msg(20)
        await client.close()
        return answer.data, answer.headers["Status"]

    assert asyncio.run(main()) == (b"", "503")


def test_a_ping_is_written_ahead_of_a_pending_subscription(nats_server):
    async def main():
        client = await connect(nats_server.url)
        written, write = [], client._transport._io_writer.transport.write
        client._transport.write = lambda data: (written.append(data), write(data))
        client._transport.writelines = lambda lines: client._transport.write(b"".join(lines))
        await client.subscribe("x")
        await client.rtt()
        await client.close()
        return b"".join(written)

    assert asyncio.run(main()).startswith(b"PING\r\nSUB x")


def test_a_reply_subject_that_is_not_utf8_ends_the_read_loop_of_a_client_that_seems_connected(nats_server):
    async def main():
        client = await connect(nats_server.url)
        await client.subscribe("x")
        await client.flush(), await client.flush()
        with BareClient(nats_server.port) as sender:
            sender.publish("x", b"", reply=b"\xff")
            await asyncio.wait_for(client._reading_task, 20)
        assert client.is_connected
        with pytest.raises(errors.TimeoutError):
            await client.rtt(0.1)
        await client.close()

    asyncio.run(main())


def test_close_hangs_on_a_black_hole_until_the_socket_is_aborted(nats_server):
    async def main():
        client = await connect(nats_server.url)
        nats_server.pause()
        for _ in range(100):
            await client.publish("x", bytes(MAX_MESSAGE_BYTES))
        closing = asyncio.create_task(client.close())
        assert not (await asyncio.wait([closing], timeout=0.3))[0]
        client._transport._bare_io_writer.transport.abort()
        await asyncio.wait_for(asyncio.gather(closing, return_exceptions=True), 20)

    asyncio.run(main())


def test_a_queue_group_gives_each_request_to_one_member(nats_server):
    with BareClient(nats_server.port) as one, BareClient(nats_server.port) as other:
        for member in (one, other):
            member.send(b"SUB work group 1\r\n")
            member.flush()
        for number in range(64):
            one.publish("work", b"%d" % number)
        one.flush(), other.flush()
        shares = [list(member.messages.queue) for member in (one, other)]
    assert all(shares)
    assert sorted(map(int, shares[0] + shares[1])) == list(range(64))
