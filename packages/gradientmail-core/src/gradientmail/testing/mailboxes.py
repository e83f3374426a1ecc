"""The conformance suite for mailboxes."""

import asyncio
import random
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from gradientmail.errors import CorruptObjectError
from gradientmail.mailbox import Data, Mailbox

Connect: TypeAlias = Callable[[], Mailbox]


class MailboxSuite:
    """Tests that every mailbox must pass, as a base class for pytest.

    Supply a fixture ``connect``: a function that opens a mailbox. All calls within one test reach
    the same place, which starts empty::

        class TestMyMailbox(MailboxSuite):
            @pytest.fixture
            def connect(self, tmp_path):
                return lambda: MyMailbox(tmp_path)
    """

    many_objects = 1005
    """Set this above the size of the store's pages, and of its bulk deletes."""
    large_object_bytes = 10 * 2**20 + 1
    racers = 6
    races = 15

    def test_a_new_place_is_empty(self, connect: Connect) -> None:
        mailbox = connect()
        _expect(_read(mailbox, "log/absent"), None, "a missing object")
        _expect(_keys(mailbox) | _keys(mailbox, "log/"), set(), "the listing")

    def test_a_write_is_visible_to_others_once_it_returns(self, connect: Connect) -> None:
        writer, reader = connect(), connect()
        for data in (b"first", b"the second", b"3"):
            asyncio.run(writer.put("leases/a", data))
            _expect(_read(reader, "leases/a"), data, "the object after a put")
            listed = [(entry.key, entry.size) for entry in asyncio.run(reader.list("leases/"))]
            _expect(listed, [("leases/a", len(data))], "the listing after a put")

    def test_it_takes_every_kind_of_buffer_and_keeps_none(self, connect: Connect) -> None:
        mailbox, buffer = connect(), bytearray(range(256))
        kinds: dict[str, Data] = {"empty": b"", "all": buffer, "part": memoryview(buffer)[3:9]}
        for write in (mailbox.put, mailbox.create):
            for name, data in kinds.items():
                key, written = f"{write.__name__}/{name}", bytes(data)
                asyncio.run(write(key, data))
                buffer[:] = buffer[::-1]
                _expect(_read(mailbox, key), written, f"{key}, after its buffer was reused")

    def test_keys_keep_every_character_that_runs_use(self, connect: Connect) -> None:
        mailbox = connect()
        keys = {"run.json", "a/b/c/d/e", "x=1/!gpu_0-9.z", "x=1/a!b=c", "x=1/" + "k" * 200}
        _each(mailbox.put(key, key.encode()) for key in keys)
        _expect(_keys(mailbox), keys, "the listing")
        _expect(len(_keys(mailbox, "x=1/")), 3, "the count under 'x=1/'")
        for key in keys:
            _expect(_read(mailbox, key), key.encode(), key)
        asyncio.run(mailbox.delete(sorted(keys)))
        _expect(_keys(mailbox), set(), "the listing after deleting all")

    def test_create_writes_only_a_free_key(self, connect: Connect) -> None:
        mailbox = connect()
        _expect(asyncio.run(mailbox.create("log/0", b"first")), True, "the first create")
        _expect(asyncio.run(connect().create("log/0", b"second")), False, "the second create")
        _expect(_read(mailbox, "log/0"), b"first", "the object")
        asyncio.run(mailbox.put("log/1", b"put"))
        _expect(asyncio.run(mailbox.create("log/1", b"late")), False, "a create after a put")
        asyncio.run(mailbox.delete(["log/0"]))
        _expect(asyncio.run(mailbox.create("log/0", b"third")), True, "a create after a delete")

    def test_exactly_one_of_racing_creates_wins(self, connect: Connect) -> None:
        mailboxes = [connect() for _ in range(self.racers)]
        start = threading.Barrier(self.racers, timeout=60)

        def race(racer: int, key: str) -> bool:
            async def create() -> bool:
                start.wait()
                return await mailboxes[racer].create(key, bytes([racer]) * 4096)

            return asyncio.run(create())

        with ThreadPoolExecutor(self.racers) as pool:
            for key in (f"log/{number}" for number in range(self.races)):
                won = list(pool.map(race, range(self.racers), [key] * self.racers))
                _expect(sum(won), 1, f"the number of winners of {key}")
                _expect(_read(mailboxes[0], key), bytes([won.index(True)]) * 4096, key)

    def test_a_reader_never_sees_part_of_a_write(self, connect: Connect) -> None:
        writer, reader = connect(), connect()
        versions = [bytes([number]) * (200_000 + number) for number in range(12)]
        asyncio.run(writer.put("blob", versions[0]))
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: [asyncio.run(writer.put("blob", v)) for v in versions])
            while not writing.done():
                _expect(_read(reader, "blob") in versions, True, "whether a read was whole")
            writing.result()

    def test_a_large_object_comes_back_unchanged(self, connect: Connect) -> None:
        mailbox, data = connect(), random.Random(0).randbytes(self.large_object_bytes)
        for write in (mailbox.put, mailbox.create):
            asyncio.run(write(write.__name__, data))
            _expect(_read(mailbox, write.__name__), data, f"a large {write.__name__}")
        _expect(asyncio.run(mailbox.create("put", data)), False, "a large create on a taken key")

    def test_an_object_above_the_limit_is_refused(self, connect: Connect) -> None:
        mailbox = connect()
        asyncio.run(mailbox.put("blob", bytes(100)))
        _expect(_read(mailbox, "blob", limit=100), bytes(100), "an object at the limit")
        _expect(_read(mailbox, "absent", limit=100), None, "a missing object")
        for limit in (99, 0):
            refused = None
            try:
                _read(mailbox, "blob", limit)
            except CorruptObjectError as error:
                refused = error.key
            _expect(refused, "blob", f"the key refused at a limit of {limit}")

    def test_a_listing_holds_all_under_its_prefix_and_no_more(self, connect: Connect) -> None:
        mailbox, inside = connect(), {"log/1", "log/deep/er/2"}
        _each(mailbox.put(key, b"x") for key in {*inside, "logs/3", "log.json", "a/log/4"})
        _expect(_keys(mailbox, "log/"), inside, "the listing of 'log/'")
        _expect(_keys(mailbox, "log/deep/"), {"log/deep/er/2"}, "the listing of 'log/deep/'")
        for limit, count in ((0, 0), (1, 1), (2, 2), (50, 2)):
            found = _keys(mailbox, "log/", limit) & inside
            _expect(len(found), count, f"the count at a limit of {limit}")

    def test_many_objects_are_all_listed_and_all_deleted(self, connect: Connect) -> None:
        mailbox, keys = connect(), [f"log/{number:06}" for number in range(self.many_objects)]
        _each(mailbox.put(key, b"x") for key in keys)
        listed = sorted(entry.key for entry in asyncio.run(mailbox.list("log/")))
        _expect(len(listed), len(keys), "the length of the listing")
        _expect(listed, keys, "the listing")
        asyncio.run(mailbox.delete(["log/absent", *keys[1:]]))
        _expect(_keys(mailbox), {keys[0]}, "what is left")

    def test_a_tag_changes_with_the_bytes_and_not_by_itself(self, connect: Connect) -> None:
        writer, reader, tags = connect(), connect(), []
        for number in range(20):
            asyncio.run(writer.put("leases/a", b"%02d" % number))
            tags.append(asyncio.run(reader.list("leases/"))[0].tag)
        _expect(len(set(tags)), 20, "the number of tags of 20 versions of one size")
        asyncio.run(writer.put("other", b"x"))
        _expect(asyncio.run(reader.list("leases/"))[0].tag, tags[-1], "an untouched object's tag")

    def test_delete_removes_only_its_keys_and_allows_missing_ones(self, connect: Connect) -> None:
        mailbox = connect()
        _each(mailbox.put(key, b"x") for key in ("a/1", "a/10", "a/2"))
        for keys in ([], ["absent"], ["a/0", "a/1", "b/c/absent", "a/2"]):
            asyncio.run(mailbox.delete(keys))
        _expect(_keys(mailbox), {"a/10"}, "what is left")
        _expect(_read(mailbox, "a/1"), None, "a deleted object")

    def test_one_mailbox_serves_several_event_loops_at_once(self, connect: Connect) -> None:
        mailbox = connect()

        def visit(thread: int) -> None:
            keys = [f"thread-{thread}/{number}" for number in range(5)]
            _each(mailbox.put(key, key.encode()) for key in keys)
            for key in keys:
                _expect(_read(mailbox, key), key.encode(), key)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(visit, range(4)))
        _expect(len(_keys(mailbox)), 20, "the number of objects")

    def test_it_says_where_it_is(self, connect: Connect) -> None:
        url = connect().url
        _expect(isinstance(url, str) and url != "", True, "whether the url is a non-empty str")
        _expect(connect().url, url, "the url of a second connection")


def _expect(found: object, wanted: object, what: str) -> None:
    # pytest explains a bare assert only in the modules that it collects.
    if found != wanted:
        raise AssertionError(f"Expected {what} to be {wanted!r:.200}, but found {found!r:.200}.")


def _read(mailbox: Mailbox, key: str, limit: int | None = None) -> bytes | None:
    data = asyncio.run(mailbox.get(key, limit))
    return None if data is None else bytes(data)


def _keys(mailbox: Mailbox, prefix: str = "", limit: int | None = None) -> set[str]:
    return {entry.key for entry in asyncio.run(mailbox.list(prefix, limit))}


def _each(requests: Iterable[Awaitable[object]]) -> None:
    """Make the requests on one event loop, eight at a time."""
    remaining = iter(requests)

    async def drain() -> None:
        for request in remaining:
            await request

    async def together() -> None:
        await asyncio.gather(*(drain() for _ in range(8)))

    asyncio.run(together())
