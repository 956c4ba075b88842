"""An S3 server on loopback, and a relay before it that adds latency or goes down. For benchmarks and tests."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from zipssl.errors import UserError

LOOPBACK = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "made-up-access-key", "made-up-secret-key"
_ROOT = Path(__file__).resolve().parents[2]
_START_S = 120.0


def find_seaweedfs() -> str | None:
    return shutil.which("weed", path=f"{Path(sys.prefix) / 'seaweedfs/bin'}:{os.environ.get('PATH', '')}")


def s3_environment(port: int) -> dict[str, str]:
    """With these, a client reaches only this server: no cloud, no metadata address, and none of the user's keys."""
    endpoints = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], f"http://{LOOPBACK}:{port}")
    files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_SESSION_TOKEN": ""}
    rest = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": LOOPBACK}
    return endpoints | files | keys | rest


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs(folder: Path, ports: list[int] | None = None) -> Iterator[int]:
    """Yields the S3 port, which is the first of the eight `ports`."""
    if (program := find_seaweedfs()) is None:
        raise UserError("SeaweedFS is not installed", "Run scripts/install-seaweedfs")
    folder.mkdir(parents=True, exist_ok=True)
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    user = {"name": "user", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = ports or free_ports(8)
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = dict[str, object](zip(names, ports, strict=True)) | {"ip": LOOPBACK, "ip.bind": LOOPBACK, "dir": "."}
    flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
    flags |= {"master.peers": "none", "master.volumeSizeLimitMB": 512, "volume.max": 64}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    words = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("a") as log, _running(words, ports[0], cwd=folder, log=log.fileno()):
        yield ports[0]


def upload(folder: Path, url: str, port: int) -> None:
    """Makes the bucket if need be, and waits for a server that is still starting."""
    import s3fs

    files = s3fs.S3FileSystem(endpoint_url=f"http://{LOOPBACK}:{port}", key=ACCESS_KEY, secret=SECRET_KEY)
    paths, deadline = [path for path in folder.rglob("*") if path.is_file()], time.monotonic() + _START_S
    while True:
        try:
            files.makedirs(url.split("/")[2], exist_ok=True)
            files.put(list(map(str, paths)), [f"{url}/{path.relative_to(folder)}" for path in paths], batch_size=8)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@contextmanager
def relay(port: int, target_port: int, delay_s: float = 0.0) -> Iterator[None]:
    """Passes connections on, each request after a delay. When the block ends they are all cut, as in an outage."""
    with _running([sys.executable, "-m", __spec__.name, str(port), str(target_port), str(delay_s)], port, cwd=_ROOT):
        yield


@contextmanager
def _running(words: list[str], port: int, cwd: Path, log: int | None = None) -> Iterator[None]:
    with subprocess.Popen(words, cwd=cwd, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + _START_S
            while not _is_open(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UserError(f"{words[0]} did not start", f"See its log in {cwd}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


async def _serve(port: int, target_port: int, delay_s: float) -> None:
    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay_s)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, target_port, limit=1 << 20)
        await asyncio.gather(copy(reader, far_writer, delay_s), copy(far_reader, writer, 0.0))

    await (await asyncio.start_server(connect, LOOPBACK, port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
