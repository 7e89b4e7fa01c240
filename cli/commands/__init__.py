"""The list of commands, and one module for each group of them. They call the library and print through `display`.

After a change to a command, run scripts/cli_reference.py, which writes the reference in docs/cli.md.
"""

from __future__ import annotations

import click

from ..command import LazyCommand, LazyGroup

_CLOUD = [
    LazyCommand("init", "cloud:init", "Create a fleet."),
    LazyCommand("serve", "cloud:serve", "Run the aggregator."),
    LazyCommand("invite", "cloud:invite", "Print a token with which a device can join."),
    LazyCommand("certify", "auditing:certify", "Enrol a device that no network reaches."),
    LazyCommand("devices", "devices:devices", "List the devices, and which are behind, revoked or cloned."),
    LazyCommand("revoke", "devices:revoke", "Refuse a device's key from now on."),
    LazyCommand("readmit", "devices:readmit", "Admit a revoked device's work that was set aside."),
    LazyCommand("claims", "claims:claims", "List the leases in force, and who holds each."),
    LazyCommand("break", "claims:break_claim", "End a lease, so that another can claim its path."),
    LazyCommand("retain", "retaining:retain", "Trim the old history of some flows, from now on."),
    LazyCommand("late", "retaining:late", "List the work that came from below what was trimmed, or bring it in."),
    LazyCommand("delete", "leaving:delete", "Delete flows for the whole fleet, names and all."),
    LazyCommand("backup", "cloud:backup", "Copy the fleet, as it is at one moment, to a new folder."),
    LazyCommand("confirm", "devices:confirm", "Let a restored aggregator hand data out again."),
    LazyCommand("migrate", "cloud:migrate", "Move a fleet, or a backup, from SQLite to PostgreSQL."),
    LazyCommand("changes", "cloud:changes", "List every node of the fleet once, parents first."),
    LazyCommand("mirror", "mirroring:mirror", "Keep each flow's present state in Redis, as JSON."),
    LazyCommand("broker-config", "broker:broker_config", "Write a nats-server's configuration, with TLS and logins."),
]
_SECRET = [
    LazyCommand("new", "secret:new", "Write a random secret to a new file."),
    LazyCommand("change", "secret:change", "Give an encrypted folder another secret."),
]
SECTIONS: dict[str, list[click.Command]] = {
    "Getting started": [
        LazyCommand("demo", ".demo.command:demo", "Watch two devices work through an outage and merge."),
        LazyCommand("simulate", "simulate:simulate", "Run a simulated fleet and check that nothing is lost."),
        LazyCommand("completion", ".completion:completion", "Print the script that makes Tab work in your shell."),
    ],
    "Joining and running a fleet": [
        LazyCommand("join", "syncing:join", "Enrol a device in a fleet."),
        LazyCommand("sync", "syncing:sync", "Exchange nodes with the aggregator."),
        LazyCommand("rekey", "syncing:rekey", "Give a device a new key, and keep its flows."),
        LazyGroup("cloud", _CLOUD, help="Set up and run the aggregator: init, serve, invite, backup."),
    ],
    "Looking into flows": [
        LazyCommand("flows", "reading:flows", "List the flows in a folder."),
        LazyCommand("show", "reading:show", "Print a flow's state, now or in the past."),
        LazyCommand("log", "reading:log", "Print a flow's history, newest first, or draw it."),
        LazyCommand("diff", "reading:diff", "Print what differs between two states."),
        LazyCommand("conflicts", "reading:conflicts", "List open conflicts, with each side's value and author."),
        LazyCommand("watch", "reading:watch", "Print a flow's nodes and conflicts as they arrive."),
        LazyCommand("ui", "ui:ui", "Look at a folder's flows in a browser."),
    ],
    "Changing flows": [
        LazyCommand("resolve", "writing:resolve", "Settle a conflict."),
        LazyCommand("rewind", "writing:rewind", "Take a flow back to an earlier state."),
        LazyCommand("import", "importing:import_file", "Read a recorded agent run or a ROS 2 bag into a flow."),
        LazyCommand("import-threads", "importing:import_threads", "Copy in the threads of a LangGraph SqliteSaver."),
        LazyCommand("mcp", "mcp:mcp", "Offer a device's flows to an MCP client."),
    ],
    "Looking after a folder": [
        LazyCommand("status", "status:status", "Print what a device has yet to sync, or how a fleet stands."),
        LazyCommand("verify", "status:verify", "Check every stored node's hash and signature."),
        LazyCommand("compact", "compacting:compact", "Shrink a folder."),
        LazyCommand("unfollow", "leaving:unfollow", "Stop receiving the flows that match a pattern."),
        LazyCommand("drop", "leaving:drop", "Remove a flow from this device alone."),
        LazyGroup("secret", _SECRET, help="Make or change the secret that encrypts a folder."),
    ],
    "Bundles and repair": [
        LazyCommand("export", "auditing:export", "Write a signed bundle of a state or of whole flows."),
        LazyCommand("check", "auditing:check", "Verify a bundle offline, and print who wrote what."),
        LazyCommand("load", "auditing:load", "Import a bundle, as a sync would."),
        LazyCommand("key", "auditing:key", "Print a device's public key."),
        LazyCommand("repair", "auditing:repair", "Rebuild a damaged device from the aggregator."),
    ],
    "Personal data": [
        LazyCommand("scan", "privacy:scan", "Find personal data and secrets in what is stored."),
        LazyCommand("erase", "privacy:erase", "Remove data from a flow and its history, for good."),
    ],
}


class _Root(LazyGroup):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{one.name:<14}", one.get_short_help_str(80)) for one in commands])


flowstate = _Root(
    "flowstate",
    [one for commands in SECTIONS.values() for one in commands],
    help="Execution memory for agents and robots that keeps working when the network does not.",
    epilog="`flowstate COMMAND --help` shows a command's flags and an example.",
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
click.version_option(package_name="flowstate-sync", message="flowstate %(version)s")(flowstate)
