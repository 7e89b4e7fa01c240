"""Changes to msgpack that keep it msgpack, so that an input gets past the first check of its shape."""

import msgpack

ODD = [
    *(None, True, False, 0, 1, 2, -1, 15, 16, 17, 255, 256, 1.5, float("nan"), float("inf")),
    *(2**31, 2**32 - 2, 2**32, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)),
    *(
        "",
        "*",
        "main",
        "\0",
        "\ud800",
        "[",
        "x" * 300,
        b"",
        b"\0",
        b"\xc1",
        bytes(16),
        bytes(32),
        bytes(64),
        [],
        [[]],
        {},
    ),
]


def pack(item):
    return msgpack.packb(item, unicode_errors="surrogatepass")


def unpack(data):
    """The item, or None for what is not msgpack of a modest depth."""
    try:
        item = msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)
        pack(item)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    return item


def flip(rng, data):
    at = rng.randrange(len(data) + 1)
    change = rng.choice([rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]) if at < len(data) else b"", b""])
    return rng.choice([data[:at] + change + data[at + 1 :]] * 4 + [data[:at], data[:at] + change + data[at:]])


def mutate(rng, data, change_bytes=flip, depth=0):
    """`data` with one item changed. An item that is packed inside another is changed in the same way."""
    root = [unpack(data)]
    if type(root[0]) is not list or depth > 3 or rng.random() < 0.05:
        return change_bytes(rng, data)
    places, waiting = [], [root]
    while waiting:
        array = waiting.pop()
        places += [(array, n) for n in range(len(array))]
        waiting += [item for item in array if type(item) is list]
    array, n = rng.choice(places)
    item, roll = array[n], rng.random()
    other = unpack(pack((place := rng.choice(places))[0][place[1]]))
    if roll < 0.15:
        array[n] = rng.choice(ODD)
    elif roll < 0.25:
        array[n] = other
    elif type(item) is bytes:
        array[n] = mutate(rng, item, change_bytes, depth + 1)
    elif type(item) is str:
        array[n] = change_bytes(rng, item.encode(errors="replace")).decode(errors="replace")
    elif type(item) is bool:
        array[n] = not item
    elif type(item) is int:
        array[n] = min(max(item + rng.choice([-2, -1, 1, 2, 8]), -(2**63)), 2**64 - 1)
    elif type(item) is list and item:
        at = rng.randrange(len(item))
        item[at : at + 1] = rng.choice([[], [item[at]] * rng.choice([2, 2, 40]), [other, item[at]]])
    else:
        array[n] = [other]
    try:
        return pack(root[0])
    except ValueError:  # too deep
        return data
