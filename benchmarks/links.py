"""Throttled loopback links: one TCP relay for each node, which also counts what passes."""

import asyncio
import contextlib
import re
import threading
import time
from dataclasses import dataclass

_PACKET = 16384
_REQUEST = re.compile(rb"(?:GET|PUT|POST|DELETE|HEAD) /\S* HTTP/1\.1\r\n")


@dataclass
class Wire:
    """One direction of a link. A node's connections share its ``rate``, in bytes a second."""

    rate: float
    delay: float
    carried: int = 0
    requests: int = 0
    free_at: float = 0.0

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Copy a connection's bytes, each packet after its turn on the wire and the delay."""
        packets: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, packet = await packets.get()
                await asyncio.sleep(due - time.monotonic())
                if not packet:
                    return writer.close()
                writer.write(packet)

        delivery = asyncio.create_task(deliver())
        with contextlib.suppress(ConnectionError):
            while packet := await reader.read(_PACKET):
                self.carried += len(packet)
                self.requests += bool(_REQUEST.match(packet))
                self.free_at = max(self.free_at, time.monotonic()) + len(packet) / self.rate
                packets.put_nowait((self.free_at + self.delay, packet))
                await asyncio.sleep(self.free_at - time.monotonic())
        packets.put_nowait((0, b""))
        await delivery


class Links:
    """Relays to one port, on a thread of their own."""

    def __init__(self, target: int) -> None:
        self._target, self._loop = target, asyncio.new_event_loop()
        self._connections: set[asyncio.Future] = set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def add(self, up: Wire, down: Wire) -> int:
        """Open a link, and return its port."""

        async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            both = asyncio.gather(up.relay(reader, far_writer), down.relay(far_reader, writer))
            self._connections.add(both)
            await both
            self._connections.discard(both)

        opening = asyncio.start_server(connect, "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(opening, self._loop).result()
        return server.sockets[0].getsockname()[1]
