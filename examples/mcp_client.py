"""An MCP client starts `flowstate mcp`, writes, and after a restart retries the write without paying twice.

Needs the `mcp` extra.
"""

import asyncio
import sys
import tempfile

from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

BOOKING = {
    "changes": [
        {"op": "set", "path": ["hotel"], "value": "H-17"},
        {"op": "increment", "path": ["spent"], "value": 120},
    ],
    "idempotency_key": "book-hotel-1",
}


async def main():
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "flowstate.cli", "mcp", folder, "--flow", "trip/42"]
        for run in ("first", "second"):
            async with Client(stdio_client(StdioServerParameters(command=sys.executable, args=arguments))) as client:
                written = await client.call_tool("flowstate_update", BOOKING)
                print(f"{run} run writes:", written.structured_content)
                read = await client.call_tool("flowstate_get")
                print(f"{run} run reads:", read.structured_content["value"])


if __name__ == "__main__":
    asyncio.run(main())
