"""The journal's stream: made easy to tear, and repaired as an operator would."""

import subprocess
from pathlib import Path

import aiormq

from .actor import NAMESPACE
from .rabbit import Node, restart

# The seconds that a power cut takes back then span several segments.
_SEGMENT_BYTES = 50_000


async def declare(node: Node) -> None:
    connection = await aiormq.connect(node.url)
    channel = await connection.channel()
    await channel.queue_declare(
        f"{NAMESPACE}.journal",
        durable=True,
        arguments={"x-queue-type": "stream", "x-stream-max-segment-size-bytes": _SEGMENT_BYTES},
    )
    await connection.close()


def repair(binary: str, nodes: list[Node], log: Path) -> list[str]:
    """Returns what went wrong."""
    where = "--amqp-url", ",".join(node.url for node in nodes), "--namespace", NAMESPACE
    ended = subprocess.run([binary, "repair", *where], capture_output=True, text=True, check=False)
    with log.open("a") as file:
        file.write(ended.stdout + ended.stderr)
    if "move away" in ended.stderr:
        restart(nodes, Node.remove_torn_files)
    elif ended.returncode or "lost" in ended.stdout:
        return [f"not repaired: {ended.stdout}{ended.stderr}"]
    return []
