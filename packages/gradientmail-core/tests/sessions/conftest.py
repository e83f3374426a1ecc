import pytest

from gradientmail.mailbox.memory import MemoryMailbox


@pytest.fixture
def mailbox():
    return MemoryMailbox()
