"""Every request to a server. Each passes the list of allowed hosts, and waits out an outage."""

import errno
import math
import os
import threading
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from zipssl.errors import StorageError, missing_extra
from zipssl.messages import warn
from zipssl.storage.cache import DiskCache
from zipssl.storage.settings import check_allowed, current_storage, is_allowed
from zipssl.storage.signed import read_signed
from zipssl.urls import host_of, without_secrets

if TYPE_CHECKING:
    from aiohttp import ClientRequest, ClientResponse
    from fsspec import AbstractFileSystem

T = TypeVar("T")
CONNECTIONS = 32  # of one process
_LONGEST_PAUSE_S, _SHORTEST_TRY_S, _WARN_EVERY_S = 2.0, 2.0, 60.0
_WITNESSES = 8
_STALLED_S = 15.0  # as s3fs has it
_UNRANGED_BYTES = 1 << 26  # A server without ranges may still send a file this small.
_NO_ACCESS = "Check the URL and the credentials; for a public bucket set FSSPEC_S3_ANON=true or FSSPEC_GS_TOKEN=anon"

_known_objects: dict[str, str] = {}  # for each host, a URL that it has served
_listed_objects: dict[str, set[str]] = {}  # for each host, a few URLs that `prepare` has found on it
_outages: dict[str, tuple[float, float]] = {}  # for each host that is down, its first and last failure
_warned_at: dict[str, float] = {}
_creating: dict[int, threading.Lock] = {}


def expect_objects(urls: Iterable[str]) -> None:
    """If a host has served nothing yet and lacks all of these, it is at fault, and no cut is skipped for it."""
    for url in sorted(set(urls), key=lambda url: zlib.crc32(url.encode())):  # shuffled, as neighbours get lost together
        if len(listed := _listed_objects.setdefault(host_of(url), set())) < _WITNESSES:
            listed.add(url)


def fetch(url: str, start: int, stop: int) -> bytes:
    """Those of these bytes that the object has. Raises FileNotFoundError if it alone is missing, or StorageError."""
    read = partial(_read_range, url=url, start=start, stop=stop)
    return _cached(url, f"{start} {stop}", read)


def size_of(url: str) -> int:
    def ask(files: "AbstractFileSystem", timeout_s: float) -> bytes:
        if (size := files.info(url, timeout=timeout_s)["size"]) is None:
            raise StorageError(f"{host_of(url)} does not give the size of {url}", "Copy the file to a disk or a bucket")
        return int(size).to_bytes(8)

    return int.from_bytes(_cached(url, "size", ask))


def download(url: str, target: Path) -> None:
    _request(url, lambda files, _: files.get_file(url, str(target)))


def list_objects(url: str) -> list[str]:
    """The URL of each object at or under `url`. A web server has no listing, and so gives none."""
    if host_of(url).startswith("http"):
        return []
    names = _request(url, lambda files, _: files.find(url))
    return [f"{url.partition(':')[0]}://{name}" for name in names if not name.endswith("/")]


def _cached(url: str, what: str, call: Callable[["AbstractFileSystem", float], bytes]) -> bytes:
    check_allowed(url)
    settings, key = current_storage(), f"{url} {what}"
    disk = settings.storage_cache and DiskCache(settings.storage_cache, int(settings.storage_cache_gb * 1e9))
    if disk and (kept := disk.get(key)) is not None:
        return kept
    if data := _request(url, call):
        _known_objects.setdefault(host_of(url), url)
    if disk:
        disk.put(key, data)
    return data


def _read_range(files: "AbstractFileSystem", timeout_s: float, url: str, start: int, stop: int) -> bytes:
    is_up = (host := host_of(url)) in _known_objects and host not in _outages
    if is_up and host.startswith("s3:") and (data := read_signed(files, url, start, stop, timeout_s)) is not None:
        return data
    try:
        return bytes(files.cat_file(url, start=start, end=stop, timeout=timeout_s))
    except Exception as error:
        if _status_of(error) == 416:  # The object ends before `start`.
            return b""
        raise


def _request(url: str, call: Callable[["AbstractFileSystem", float], T]) -> T:
    """The libraries retry for a few seconds. This goes on for --storage-timeout, so that no outage costs a cut."""
    check_allowed(url)
    host, wait_s, pause_s = host_of(url), current_storage().storage_timeout, 0.1
    # Requests share an outage's clock, or each that was queued would wait for the whole time again.
    first_s, last_s = _outages.get(host, (0.0, -math.inf))
    deadline = (first_s if time.monotonic() < last_s + _STALLED_S else time.monotonic()) + wait_s
    while True:
        try:
            result = call(_filesystem(host), max(deadline - time.monotonic(), _SHORTEST_TRY_S))
            _outages.pop(host, None)
            return result
        except StorageError:
            raise
        except Exception as raised:  # Each client library has errors of its own.
            # fsspec reports any fault in asking a web server for a size as a missing file.
            hides_cause = isinstance(raised, FileNotFoundError) and host.startswith("http")
            error = (hides_cause and raised.__cause__) or raised
            if isinstance(error, StorageError):
                raise error from None
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # of the local disk
                raise
        cause = without_secrets(" ".join(str(error).split())).rstrip(".") or "no answer"
        is_missing = isinstance(error, FileNotFoundError) or _status_of(error) == 404
        if is_missing and "bucket does not exist" not in cause and _still_serves(host):
            raise FileNotFoundError(errno.ENOENT, "there is no such object", url)
        # From a host that has answered before, even a refusal may pass: it is restarting, or a token is being renewed.
        if host not in _known_objects and (is_missing or _is_refusal(error)):
            raise StorageError(f"{url} cannot be read ({cause})", _NO_ACCESS)
        cause = "it has lost objects that it had" if is_missing else cause
        _outages[host] = deadline - wait_s, time.monotonic()
        if time.monotonic() + pause_s > deadline:
            raise StorageError(
                f"{host} has not served {url} for {wait_s:g} s ({cause})",
                "Repeat the command when it is back; --storage-timeout sets how long to wait",
            )
        _warn_of_outage(host, f"{host} does not answer ({cause}); waiting up to {wait_s:g} s")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _still_serves(host: str) -> bool:
    """Tells one missing object from a server that has lost its disk, and so says that all are missing."""
    witnesses = {_known_objects[host]} if host in _known_objects else _listed_objects.get(host)
    for url in witnesses or ():
        with suppress(Exception):
            if _read_range(_filesystem(host), _STALLED_S, url, 0, 1):
                _known_objects[host] = url
                return True
    return not witnesses


def _status_of(error: BaseException) -> object:
    """The HTTP status, as aiohttp, gcsfs and botocore each give it."""
    response = getattr(error.__cause__, "response", None)
    from_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    return getattr(error, "status", None) or getattr(error, "code", None) or from_boto


def _is_refusal(error: BaseException) -> bool:
    names_it = any(word in type(error).__name__ for word in ("Credential", "Certificate", "Validation", "Invalid"))
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return names_it or is_forbidden or _status_of(error) in (400, 401, 403)


def _warn_of_outage(host: str, text: str) -> None:
    if time.monotonic() > _warned_at.get(host, -_WARN_EVERY_S) + _WARN_EVERY_S:
        _warned_at[host] = time.monotonic()
        warn(text)


def _filesystem(host: str) -> "AbstractFileSystem":
    with _creating.setdefault(os.getpid(), threading.Lock()):
        return _open_filesystem(host, os.getpid())


@cache
def _open_filesystem(host: str, _pid: int) -> "AbstractFileSystem":
    """A client does not survive a fork, so each process has its own."""
    import fsspec

    scheme, uncached = host.partition(":")[0], {"skip_instance_cache": True, "use_listings_cache": False}
    try:
        if scheme == "gs":
            from gcsfs.core import GCSFileSystem  # fsspec's choice also speaks gRPC, which hangs after a fork.

            return GCSFileSystem(**uncached)
        if scheme == "s3":
            defaults = {"max_pool_connections": CONNECTIONS, "signature_version": "s3v4"}
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            return fsspec.filesystem("s3", config_kwargs=defaults | configured, **uncached)
        return fsspec.filesystem(scheme, **_web_options(), **uncached)
    except ImportError:
        raise StorageError(*missing_extra(f"Reading {host}", "data")) from None


def _web_options() -> dict[str, object]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=_STALLED_S, sock_read=_STALLED_S)
    # `trust_env` reads ~/.netrc and the proxy variables.
    session = {"middlewares": (_guard,), "trust_env": True, "timeout": timeout}
    return {"client_kwargs": session, "headers": {"Accept-Encoding": "identity"}}


async def _guard(
    request: "ClientRequest", send: Callable[["ClientRequest"], Awaitable["ClientResponse"]]
) -> "ClientResponse":
    """aiohttp calls this for each request, and so for each redirect."""
    host = str(request.url.origin())
    if not (is_allowed(host) or is_allowed(f"{request.url.scheme}://{request.url.host}:{request.url.port}")):
        raise StorageError(
            f"a server redirects to {host}, which the command line does not name",
            f"If you trust it, add --allow-hosts {host}",
        )
    response = await send(request)
    wanted = request.headers.get("Range")
    is_small = (response.content_length or 0) <= _UNRANGED_BYTES
    if wanted and response.status == 200 and not (wanted.startswith("bytes=0-") and is_small):
        response.close()
        raise StorageError(
            f"{host} ignores requests for a range of bytes, so {request.url.name} cannot be read in place",
            "Copy the file to a disk or a bucket, or use a server that honours the Range header",
        )
    return response
