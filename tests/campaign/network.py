"""Partitions between nodes, made with nftables in the campaign's own network namespace.

All nodes are on 127.0.0.1. Each listens on ports of its own, and labels the connections that it
dials with a DSCP of its own, so a connection between two of them names both.
"""

import itertools
import subprocess
from collections.abc import Iterable
from pathlib import Path

from .rabbit import Node

Link = tuple[Node, Node]
"""From one node to another."""

_STREAM_PORTS = 100


def erlang_flags(folder: Path, number: int) -> str:
    # RabbitMQ overrides these socket options, unless they are in its own file of settings.
    settings, first = folder / f"node-{number}.config", _first_stream_port(number)
    options = f"[{{nodelay,true}},{{tos,{_label(number) << 2}}}]"
    ports = f"{{{first},{first + _STREAM_PORTS - 1}}}"
    settings.write_text(
        f"[{{kernel,[{{inet_default_connect_options,{options}}}]}},"
        f"{{osiris,[{{port_range,{ports}}}]}}]."
    )
    return f"-env RABBITMQ_ADVANCED_CONFIG_FILE {settings}"


def links_cut(kind: str, node: Node, nodes: list[Node]) -> list[Link]:
    """`minority` isolates the node, `one-way` silences it, and `majority` isolates every node."""
    links = itertools.permutations(nodes, 2)
    if kind == "one-way":
        return [link for link in links if link[0] is node]
    return [link for link in links if kind == "majority" or node in link]


def cut(links: Iterable[Link]) -> None:
    marks, drops = [], []
    for sender, receiver in links:
        ours, theirs = _label(sender.number), _label(receiver.number)
        drops.append(f"ip dscp {ours} tcp dport {_ports(receiver)} counter drop")
        # A reply has no label, so its connection is given that of the node that dialled.
        marks.append(f"ip dscp {theirs} ct mark set {theirs}")
        drops.append(f"ct mark {theirs} tcp sport {_ports(sender)} counter drop")
    rules = marks + drops
    hook = "type filter hook input priority 0"
    _nft("-f", "-", text=f"table ip campaign {{ chain cut {{ {'; '.join([hook, *rules])}; }}; }}")


def mend() -> int:
    """Returns how many packets were dropped."""
    words = _nft("list", "table", "ip", "campaign").split()
    _nft("delete", "table", "ip", "campaign")
    return sum(int(count) for word, count in itertools.pairwise(words) if word == "packets")


def _label(number: int) -> int:
    return number + 1


def _ports(node: Node) -> str:
    first = _first_stream_port(node.number)
    return f"{{ {node.distribution_port}, {first}-{first + _STREAM_PORTS - 1} }}"


def _first_stream_port(number: int) -> int:
    return 6_000 + number * _STREAM_PORTS


def _nft(*arguments: str, text: str = "") -> str:
    return subprocess.check_output(["nft", *arguments], input=text, text=True)
