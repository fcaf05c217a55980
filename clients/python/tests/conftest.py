"""One private broker for all tests, and a namespace with a coordinator for each."""

import contextlib
import os

import pytest

import certificates
from campaign.rabbit import Cluster, free_port
from campaign.relay import Relay
from postgres import Postgres
from support import Latch, Warren


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("WARRENER_") and name != "WARRENER_BIN":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    certificates.write(folder)
    return folder


@pytest.fixture(scope="session")
def tls_port():
    return free_port()


@pytest.fixture(scope="session")
def node(tmp_path_factory, pems, tls_port):
    config = f"""
listeners.ssl.1 = 127.0.0.1:{tls_port}
ssl_options.cacertfile = {pems}/ca.pem
ssl_options.certfile = {pems}/broker.pem
ssl_options.keyfile = {pems}/broker.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true"""
    with Cluster(tmp_path_factory.mktemp("rabbitmq"), 1, config) as cluster:
        yield cluster.nodes[0]


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres()) as postgres:
        yield postgres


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


@pytest.fixture
def latch():
    return Latch()


@pytest.fixture
async def own_queue(client):
    """The options of a worker that consumes a queue. The kind's queue will do."""
    return {"queue": (await client._call("declare", dict, worker="default"))["queue"]}


@pytest.fixture(params=["taking", "consuming"])
def source(request, own_queue):
    return own_queue if request.param == "consuming" else {}
