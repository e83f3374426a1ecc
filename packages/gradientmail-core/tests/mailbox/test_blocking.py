"""A synchronous client that hangs holds up neither other requests nor the exit."""

import asyncio
import subprocess
import sys
import threading

from gradientmail.mailbox.folder import FolderMailbox


def test_abandoned_requests_do_not_hold_up_later_ones(tmp_path):
    release = threading.Event()

    class HangsOnWrites(FolderMailbox):
        def put_sync(self, key, data):
            release.wait()

    async def scenario():
        mailbox = HangsOnWrites(tmp_path)
        hung = [asyncio.create_task(mailbox.put("key", b"")) for _ in range(64)]
        await asyncio.sleep(0)
        for task in hung:
            task.cancel()
        return await asyncio.wait_for(mailbox.create("key", b""), 30)

    try:
        assert asyncio.run(scenario())
    finally:
        release.set()


def test_a_process_exits_past_a_hung_request_and_can_still_write_at_exit(tmp_path):
    script = """
import asyncio, atexit, contextlib, sys, threading
from gradientmail.mailbox.folder import FolderMailbox

mailbox = FolderMailbox(sys.argv[1])
mailbox.get_sync = lambda key, limit: threading.Event().wait()
atexit.register(lambda: asyncio.run(mailbox.put("parting", b"work")))
with contextlib.suppress(TimeoutError):
    asyncio.run(asyncio.wait_for(mailbox.get("key"), 0.01))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)
    assert (tmp_path / "parting").read_bytes() == b"work"
