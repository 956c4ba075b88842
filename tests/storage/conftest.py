import os
import socket

import pytest

from scripts.benchmarks.servers import LOOPBACK, find_seaweedfs, s3_environment, seaweedfs
from tests.storage.kit import make_cuts

os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No client may look up or reach another host, whatever its defaults are."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def check(host):
        if host not in (LOOPBACK, None):
            pytest.fail(f"a client tried to reach {host}")

    def checked_connect(self, to):
        check(to[0] if isinstance(to, tuple) else None)
        return connect(self, to)

    monkeypatch.setenv("no_proxy", LOOPBACK)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **more: check(host) or look_up(host, *rest, **more))
    monkeypatch.setattr(socket.socket, "connect", checked_connect)


@pytest.fixture(scope="session")
def cuts(tmp_path_factory):
    return make_cuts(tmp_path_factory.mktemp("loose"))


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not find_seaweedfs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is absent; run scripts/install-seaweedfs")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as port, pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment(port).items():
            patch.setenv(name, value)
        yield port
