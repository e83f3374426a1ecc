import pytest

from support.processes import Cluster


@pytest.fixture
def cluster(minio_url):
    with Cluster(minio_url) as cluster:
        yield cluster
