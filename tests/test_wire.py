"""Rules 7 and 8 on the run's own sockets."""

import asyncio
import pickle
import stat

import pytest
import zmq

from areal_hex.generator.draft import Draft
from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt
from areal_hex.wire import addresses
from areal_hex.wire.messages import NOT_BEGUN, Gone, Grade, Hello, Sync, Synced, joined
from areal_hex.wire.sockets import Hub, Keys, Link, Order, encode

HELLO = encode([1, Hello()])


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv(addresses.INTERFACE_VARIABLE, "lo")
    Keys.create(Attempt(tmp_path))
    return Attempt(tmp_path)


def heard_from(attempt, body, client_keys):
    """What the hub hears of a client that knows its address and its public key."""

    async def listen():
        hub, context = Hub(attempt), zmq.Context()
        client = context.socket(zmq.DEALER)
        client.routing_id = b"client"
        if client_keys:
            client.curve_serverkey = Keys.read(attempt).hub_public
            client.curve_publickey, client.curve_secretkey = client_keys
        client.connect(f"tcp://127.0.0.1:{addresses.published(attempt, 'controller').port}")
        client.send(body)
        try:
            return await hub.receive(0.5)
        finally:
            context.destroy(linger=0)
            hub.close()

    return asyncio.run(listen())


def test_only_the_runs_key_gets_in(attempt):
    keys = Keys.read(attempt)
    assert heard_from(attempt, HELLO, (keys.role_public, keys.role_secret)) == (
        "client",
        Hello(),
    )
    assert heard_from(attempt, HELLO, zmq.curve_keypair()) is None
    assert heard_from(attempt, HELLO, None) is None
    assert stat.S_IMODE((attempt.path / "keys.json").stat().st_mode) == 0o600


def test_a_pickle_is_refused_even_with_the_key(attempt, caplog):
    keys = Keys.read(attempt)
    assert heard_from(attempt, pickle.dumps(Hello()), (keys.role_public, keys.role_secret)) is None
    assert "malformed" in caplog.text


def test_a_role_names_the_controller_when_it_is_missing_or_silent(attempt):
    async def talk():
        with pytest.raises(RunError, match="controller did not start"):
            Link(attempt, "reward", 0.1, 0.3)
        hub = Hub(attempt)
        link = Link(attempt, "reward", 0.1, 0.3)
        link.send(Hello())
        assert await hub.receive(5) == ("reward", Hello())
        hub.send("reward", Synced(3))
        assert await link.receive() == Synced(3)
        with pytest.raises(RunError, match="controller has been silent"):
            await link.receive()
        hub.close()

    asyncio.run(talk())


def test_control_overtakes_tokens_and_tokens_never_overtake_control(attempt):
    async def talk():
        hub, bulk = Hub(attempt), [Grade(n, 0, 0, bytes(n * 2**17)) for n in range(30)]
        (link := Link(attempt, "reward", 5, 5)).send(Hello())
        await hub.receive(5)
        for message in (Sync(0), *bulk, Sync(1), last := Grade(30, 0, 0, b"")):
            hub.send("reward", message)
        await hub.receive(0.3)
        heard = [await link.receive() for _ in range(33)]
        hub.close()
        assert heard == [Sync(0), Sync(1), *bulk, last]

    asyncio.run(talk())


def test_only_a_roles_latest_life_is_heard_and_its_end_is_noticed(attempt):
    async def talk():
        hub, links = Hub(attempt), []
        for life in "ab":
            links.append(Link(attempt, "reward", 5, 5, life))
            links[-1].send(Hello())
            assert await hub.receive(5) == ("reward", Hello())
        for version, link in enumerate(links):
            link.send(Synced(version))
        assert await hub.receive(5) == ("reward", Synced(1))
        for socket in links[1]._sockets:
            socket.close()
        for _ in range(100):
            hub.send("reward", Sync(0))
            if heard := await hub.receive(0.05):
                break
        assert heard == ("reward", Gone()) and hub.drop("reward") == "b" and not hub.roles
        hub.close()
        with pytest.raises(RunError, match="connection to the controller has closed"):
            for _ in range(100):
                links[0].send(Hello())
                await asyncio.sleep(0.05)

    asyncio.run(talk())


def test_tokens_that_arrive_before_an_earlier_control_message_wait_for_it():
    sender, receiver = Order(), Order()
    control, bulk = sender.frame(Sync(1)), sender.frame(grade := Grade(0, 0, 0, b""))
    assert list(receiver.arrived(*bulk)) == []
    assert list(receiver.arrived(*control)) == [Sync(1), grade]


def test_what_a_draft_reports_adds_up_to_all_but_its_end():
    draft = Draft(begun := NOT_BEGUN.after(bytes(8)), most_tokens=99, stop_tokens={1})
    parts = [begun]
    for chunks in ([(0, 2)], [(0, 1), (1, 2), (3, 1)], [(3, 2)]):
        for version, count in chunks:
            draft.extend([version + 5] * count, [-version] * count, version)
        parts.append(draft.news())
        assert joined(parts) == draft.response(recalled=True) and draft.news() is None
    draft.extend([7, 1], [0, 0], 3)
    assert draft.news() is None, "one that has ended cannot carry on elsewhere"
