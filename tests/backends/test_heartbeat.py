"""The thread with which rank 0 tells the others that it is still at work."""

import threading

import pytest

from stoker.runtime.world import World


def test_an_interrupt_as_it_starts_leaves_no_thread_to_block_the_exit(monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted(thread):
        thread.daemon = True  # Or a failure would hang the tests.
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    world = World()
    world.size = 2
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        world.on_main(list)
    [thread] = started
    thread.join(5)
    assert not thread.is_alive()
