"""A real S3 server."""

import os

from support.environment import ACCESS_KEY, SECRET_KEY
from support.servers import Program, make_bucket, request


class Minio(Program):
    """MinIO with its data in ``folder``. ``stop`` and ``start`` make an outage::

    with Minio(folder) as minio:
        os.environ.update(minio.environment)
        url = minio.new_url()
    """

    program = "minio"

    def _command(self) -> tuple[list[str], dict[str, str]]:
        address = f"127.0.0.1:{self.port}"
        arguments = ["server", str(self.folder / "data"), "--quiet", "--address", address]
        return arguments, {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def _ready(self) -> bool:
        return request(self.port, "GET", "/minio/health/cluster") == 200 and make_bucket(self.port)
