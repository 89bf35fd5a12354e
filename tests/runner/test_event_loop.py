"""A server's death is raised wherever the main thread is, which may be inside a callback of asyncio's."""

import asyncio

import pytest

from rollcall_runner.bench import replay_client
from rollcall_runner.runtime.errors import ChildDied
from rollcall_runner.runtime.event_loop import ended_by_deaths


async def struck_in_a_callback(error, wait_s):
    def callback():
        raise error

    asyncio.get_running_loop().call_soon(callback)
    return await asyncio.sleep(wait_s, "finished")


def test_a_death_in_a_callback_ends_a_replay(monkeypatch):
    monkeypatch.setattr(replay_client, "_send", lambda *_: struck_in_a_callback(ChildDied("vLLM died"), 5))
    with pytest.raises(ChildDied, match="vLLM died"):
        replay_client.send_sessions([[None]], 1)


def test_another_error_in_a_callback_is_only_logged(caplog):
    assert asyncio.run(ended_by_deaths(struck_in_a_callback(ValueError("harmless"), 0.01))) == "finished"
    assert "harmless" in caplog.text
