"""Object stores on loopback, for tests and benchmarks. Importing this needs none of them."""

from support.azurite import Azurite
from support.environment import loopback_environment
from support.minio import Minio
from support.moto import Moto

__all__ = ["Azurite", "Minio", "Moto", "loopback_environment"]
