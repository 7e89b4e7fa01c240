"""The CPU time of the inspector's answers on one long flow, with two writers, merges and rewinds.

python benchmarks/inspector.py [NODES]
"""

import json
import sys
import time
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from flowstate.cloud.serving.http import listen, serving
from flowstate.edge import Append, Increment, Replica
from flowstate.inspector import create_app, load_token


def fill(folder: str, nodes: int) -> None:
    with Replica(folder, durability="normal", checkpoint_threshold=0) as replica:
        one, other = replica.flow("long"), replica.flow("long")
        kept = one.base
        for n in range(nodes):
            if n % 100 == 0:
                kept = one.get().id
                other.get()
            if n % 5000 == 4910:
                one.rewind(kept)
            else:
                writer = one if n % 100 < 80 else other
                writer.update({"sum": Increment(), "log": Append(n)}, checkpoint=n % 250 == 0)


def measure(folder: str, nodes: int) -> None:
    token = load_token(folder)
    with Replica(folder) as replica, listen("0") as listener, serving(create_app(replica, token), listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/"

        def ask(title: str, query: str) -> dict:
            began = time.process_time()
            with urlopen(Request(url + query, headers={"Authorization": f"Bearer {token}"})) as reply:
                answer = json.load(reply)
            print(f"{title:<32}{(time.process_time() - began) * 1000:8.0f} ms")
            return answer

        ask("the flow's heads and conflicts", "flow?flow=long")
        ask("the first page", "graph?flow=long&limit=80")
        ask("the oldest page", f"graph?flow=long&limit=80&start={max(nodes - 80, 0)}")
        node = ask("a page in the middle", f"graph?flow=long&limit=80&start={nodes // 2}")["rows"][0]["node"]["id"]
        ask("a node there", f"nodes/{node}?flow=long")
        ask("its state", f"state?flow=long&state={node}")
        ask("a plot", "series?flow=long&path=sum")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        count = int(sys.argv[1]) if sys.argv[1:] else 100_000
        fill(temporary, count)
        measure(temporary, count)
