"""One private broker for all tests, and a namespace with a coordinator for each."""

import pytest

from campaign.rabbit import Cluster
from campaign.relay import Relay
from support import ACK_TIMEOUT_SECONDS, Warren

_LOW_ACK_TIMEOUT = f"""
[{{rabbit, [{{consumer_timeout, {ACK_TIMEOUT_SECONDS * 1000}}}, {{channel_tick_interval, 500}}]}}].
"""


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("rabbitmq"), 1, _LOW_ACK_TIMEOUT) as cluster:
        yield cluster.nodes[0]


@pytest.fixture
async def vacant(node, tmp_path):
    """A namespace without a coordinator."""
    warren = Warren(node, tmp_path)
    yield warren
    await warren.close()


@pytest.fixture
async def warren(vacant):
    await vacant.serve()
    return vacant


@pytest.fixture
async def client(warren):
    return await warren.connect()


@pytest.fixture
async def relay(node):
    relay = Relay(node.port)
    relay.url = await relay.open()
    yield relay
    relay.close()
