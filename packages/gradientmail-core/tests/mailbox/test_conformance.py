"""The built-in mailboxes pass the suite, and each kind of broken one fails it."""

import asyncio
import dataclasses
import uuid

import pytest

from gradientmail.mailbox import open_mailbox
from gradientmail.mailbox.folder import FolderMailbox
from gradientmail.mailbox.memory import MemoryMailbox
from gradientmail.testing.mailboxes import MailboxSuite


class TestMemory(MailboxSuite):
    @pytest.fixture
    def connect(self):
        url = f"memory://{uuid.uuid4()}"
        return lambda: open_mailbox(url)


class TestFolder(MailboxSuite):
    many_objects = 200

    @pytest.fixture
    def connect(self, tmp_path):
        return lambda: FolderMailbox(tmp_path / "not yet" / "run")


class IgnoresCreateOnce(MemoryMailbox):
    async def create(self, key, data):
        await self.put(key, data)
        return True


class ChecksAndThenWrites(MemoryMailbox):
    async def create(self, key, data):
        if await self.get(key) is not None:
            return False
        await asyncio.sleep(0.005)
        await self.put(key, data)
        return True


class WritesInPlace(MemoryMailbox):
    async def put(self, key, data):
        await super().put(key, data[:100])
        await asyncio.sleep(0.005)
        await super().put(key, data)


class ListsOnePage(MemoryMailbox):
    async def list(self, prefix="", limit=None):
        return (await super().list(prefix, limit))[:1000]


class DropsThePrefixsSlash(MemoryMailbox):
    async def list(self, prefix="", limit=None):
        return await super().list(prefix.rstrip("/"), limit)


class TagsBySize(MemoryMailbox):
    async def list(self, prefix="", limit=None):
        entries = await super().list(prefix, limit)
        return [dataclasses.replace(entry, tag=str(entry.size)) for entry in entries]


class EscapesKeys(MemoryMailbox):
    async def put(self, key, data):
        await super().put(key.replace("!", "%21"), data)


class IgnoresTheLimit(MemoryMailbox):
    async def get(self, key, limit=None):
        return await super().get(key)


class TruncatesLargeObjects(MemoryMailbox):
    async def put(self, key, data):
        await super().put(key, data[: 5 * 2**20])


class KeepsTheBuffer(MemoryMailbox):
    def _freeze(self, key, data):
        return data, super()._freeze(key, data)[1]


class StopsAtAMissingKey(MemoryMailbox):
    async def delete(self, keys):
        for key in keys:
            if await self.get(key) is None:
                return
            await super().delete([key])


class BelongsToOneLoop(MemoryMailbox):
    loop = None

    async def get(self, key, limit=None):
        self.loop = self.loop or asyncio.get_running_loop()
        return await super().get(key, limit) if self.loop is asyncio.get_running_loop() else None


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (IgnoresCreateOnce, MailboxSuite.test_create_writes_only_a_free_key),
        (ChecksAndThenWrites, MailboxSuite.test_exactly_one_of_racing_creates_wins),
        (WritesInPlace, MailboxSuite.test_a_reader_never_sees_part_of_a_write),
        (ListsOnePage, MailboxSuite.test_many_objects_are_all_listed_and_all_deleted),
        (DropsThePrefixsSlash, MailboxSuite.test_a_listing_holds_all_under_its_prefix_and_no_more),
        (TagsBySize, MailboxSuite.test_a_tag_changes_with_the_bytes_and_not_by_itself),
        (EscapesKeys, MailboxSuite.test_keys_keep_every_character_that_runs_use),
        (IgnoresTheLimit, MailboxSuite.test_an_object_above_the_limit_is_refused),
        (TruncatesLargeObjects, MailboxSuite.test_a_large_object_comes_back_unchanged),
        (KeepsTheBuffer, MailboxSuite.test_it_takes_every_kind_of_buffer_and_keeps_none),
        (
            StopsAtAMissingKey,
            MailboxSuite.test_delete_removes_only_its_keys_and_allows_missing_ones,
        ),
        (BelongsToOneLoop, MailboxSuite.test_one_mailbox_serves_several_event_loops_at_once),
    ],
)
def test_the_suite_catches_a_mailbox_that(broken, check):
    mailbox = broken()
    with pytest.raises(AssertionError, match="Expected"):
        check(MailboxSuite(), lambda: mailbox)
