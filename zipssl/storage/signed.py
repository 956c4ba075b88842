"""A shortcut to S3. A request costs its client nearly as much as decoding the cut does, and a signed URL a quarter.

So s3fs signs an object's URL, and the web client reads ranges of it. Every fault is left for s3fs to retry and report.
"""

import os
import time
from collections.abc import Awaitable, Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING
from urllib.request import getproxies

from zipssl.urls import host_of

if TYPE_CHECKING:
    from aiohttp import ClientRequest, ClientResponse
    from fsspec import AbstractFileSystem

_RENEWED_S, _VALID_S = 300, 900
_TIMEOUT_S = 15.0
_TRIES = 3  # of a bucket where it has never worked, as when the requester pays or the certificate is private

_working_hosts: set[str] = set()
_failures: dict[str, int] = {}


def read_signed(s3: "AbstractFileSystem", url: str, start: int, stop: int, timeout_s: float) -> bytes | None:
    """None if s3fs has to read it."""
    host, web = host_of(url), _web_client(os.getpid())
    if web is None or (host not in _working_hosts and _failures.get(host, 0) >= _TRIES):
        return None
    try:
        signed = _signed(s3, url, int(time.time() // _RENEWED_S))
        data: bytes = web.cat_file(signed, start=start, end=stop, timeout=min(timeout_s, _TIMEOUT_S))
    except Exception:  # Its message would show the signature.
        _failures[host] = _failures.get(host, 0) + 1
        return None
    _working_hosts.add(host)
    return data


@lru_cache(1 << 13)
def _signed(s3: "AbstractFileSystem", url: str, _period: int) -> str:
    return s3.sign(url, _VALID_S)


@cache
def _web_client(_pid: int) -> "AbstractFileSystem | None":
    """None behind a proxy, or with options of the user's for the connection, which only s3fs follows."""
    import fsspec

    if {"http", "https", "all"} & getproxies().keys() or fsspec.config.conf.get("s3", {}).get("config_kwargs"):
        return None
    session = {"middlewares": (_only_ranges,), "auto_decompress": False}
    return fsspec.filesystem("http", encoded=True, client_kwargs=session, skip_instance_cache=True)


async def _only_ranges(
    request: "ClientRequest", send: Callable[["ClientRequest"], Awaitable["ClientResponse"]]
) -> "ClientResponse":
    """So no redirect is followed, and no page of errors is taken for audio."""
    response = await send(request)
    if response.status != 206:
        response.close()
        raise ConnectionError(f"status {response.status}")
    return response
