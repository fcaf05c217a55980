"""Partitions between nodes, made with nftables in the campaign's own network namespace.

All nodes listen on 127.0.0.1. Each dials from an address of its own and listens on ports of its
own, so a packet between two of them names both.
"""

import itertools
import subprocess
from collections.abc import Iterable

from .rabbit import Node

Link = tuple[Node, Node]
"""From one node to another."""

_STREAM_PORTS = 100


def erlang_flags(number: int) -> str:
    first = _first_stream_port(number)
    return (
        f"-kernel inet_default_connect_options [{{nodelay,true}},{{ip,{{127,0,0,{number + 2}}}}}] "
        f"-osiris port_range {{{first},{first + _STREAM_PORTS - 1}}}"
    )


def links_cut(kind: str, node: Node, nodes: list[Node]) -> list[Link]:
    """`minority` isolates the node, `one-way` silences it, and `majority` isolates every node."""
    links = itertools.permutations(nodes, 2)
    if kind == "one-way":
        return [link for link in links if link[0] is node]
    return [link for link in links if kind == "majority" or node in link]


def cut(links: Iterable[Link]) -> None:
    rules = []
    for sender, receiver in links:
        rules.append(f"ip saddr {_address(sender)} tcp dport {_ports(receiver)} counter drop")
        rules.append(f"ip daddr {_address(receiver)} tcp sport {_ports(sender)} counter drop")
    hook = "type filter hook input priority 0"
    _nft("-f", "-", text=f"table ip campaign {{ chain cut {{ {'; '.join([hook, *rules])}; }}; }}")


def mend() -> int:
    """Returns how many packets were dropped."""
    words = _nft("list", "table", "ip", "campaign").split()
    _nft("delete", "table", "ip", "campaign")
    return sum(int(count) for word, count in itertools.pairwise(words) if word == "packets")


def _address(node: Node) -> str:
    return f"127.0.0.{node.number + 2}"


def _ports(node: Node) -> str:
    first = _first_stream_port(node.number)
    return f"{{ {node.distribution_port}, {first}-{first + _STREAM_PORTS - 1} }}"


def _first_stream_port(number: int) -> int:
    return 6_000 + number * _STREAM_PORTS


def _nft(*arguments: str, text: str = "") -> str:
    return subprocess.check_output(["nft", *arguments], input=text, text=True)
