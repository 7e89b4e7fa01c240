"""A device process for the black-box suite: `endless_writer.py FOLDER LABEL`.

It writes numbered items with live sync on, and prints each after its update has returned. When standard input closes
it stops writing and waits for live sync alone to get everything acknowledged.
"""

import select
import sys
import time
from itertools import count

from flowstate.edge import Append, Increment, Replica

if __name__ == "__main__":
    folder, label = sys.argv[1:]
    with Replica(folder) as replica:
        replica.start_sync()
        flow = replica.flow("shared")
        for number in count():
            item = f"{label}:{number}"
            flow.get()
            flow.update({"items": Append(item), "count": Increment(1)})
            sys.stdout.write(item + "\n")
            sys.stdout.flush()
            if select.select([sys.stdin], [], [], 0.05)[0]:
                break
        while any(replica.status().unacknowledged.values()):
            time.sleep(0.02)
