"""`flowstate cloud mirror`: each flow's present state, kept in Redis."""

from __future__ import annotations

from contextlib import suppress

import click

from ..arguments import aggregator_argument
from ..command import command
from ..display.output import plural, say, say_json, send_logs_to_stderr
from ..errors import CommandError
from ..folders import open_aggregator
from ..signals import on_stop


@command("flowstate cloud mirror fleet --to redis://localhost")
@aggregator_argument
@click.option("--to", "url", metavar="URL", required=True, help="Redis; FLOWSTATE_REDIS_PASSWORD may hold its password")
@click.option("--prefix", metavar="PREFIX", default="flowstate:", help="of its keys in Redis")
@click.option("--once", is_flag=True, help="stop when Redis is up to date")
def mirror(folder: str, url: str, prefix: str, once: bool, as_json: bool) -> None:
    """It needs the `redis` extra, and follows the feed until Ctrl-C or SIGTERM."""
    from ...integrations.redis import Mirror

    with open_aggregator(folder, with_data=True) as aggregator, Mirror(aggregator, url, prefix=prefix) as redis:
        if once:
            changed = redis.catch_up()
            if restore := aggregator.restore_status():
                raise CommandError(f"the mirror is empty, since {restore}", "then run this again")
            if as_json:
                return say_json({"address": redis.address, "flows": changed})
            return say(f"{redis.address} is up to date: {plural(changed, 'flow')} changed")
        # The cursor is stored with the data, so the mirror may be cut off anywhere.
        with send_logs_to_stderr(), suppress(KeyboardInterrupt), on_stop(_interrupt):
            redis.run()


def _interrupt() -> None:
    raise KeyboardInterrupt
