"""The storage flags, which every command takes. They are no part of a run's settings, so no checkpoint holds them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path

from zipssl.config import from_dict, option
from zipssl.errors import StorageError
from zipssl.urls import SCHEMES, host_of, is_url, refuse_secrets

_VARIABLE = "ZIPSSL_STORAGE"  # how stages, ranks and loaders inherit the flags
_GROUP = "audio behind URLs"


@dataclass(frozen=True)
class StorageSettings:
    allow_hosts: tuple[str, ...] = option(
        (), "the buckets and servers that a manifest may name, as in s3://speech,example.org", _GROUP
    )
    storage_cache: Path | None = option(None, "a folder on a local disk that keeps what was fetched", _GROUP)
    storage_cache_gb: float = option(50.0, "the most that it may hold", _GROUP, above=0)
    storage_timeout: float = option(120.0, "seconds to wait for a server that is down", _GROUP, above=0)

    def naming(self, words: Iterable[str]) -> "StorageSettings":
        """Also allow the host of each URL among the command's sources, which may read NAME=URL."""
        urls = [url for word in words for url in (word, *word.split("=", 1)[1:]) if is_url(url)]
        urls = [url for url in urls if url.partition(":")[0].lower() in SCHEMES]
        for url in urls:
            refuse_secrets(url)
        listed = [host_of(host) if is_url(host) else host.lower().strip("/") for host in self.allow_hosts]
        return replace(self, allow_hosts=(*filter(None, listed), *map(host_of, urls)))


@contextmanager
def using_storage(settings: StorageSettings) -> Iterator[None]:
    """Apply the settings to this process and its children, on top of those of the command that started it."""
    before, inherited = os.environ.get(_VARIABLE, "{}"), current_storage()
    given = {name: value for name, value in asdict(settings).items() if value != getattr(StorageSettings, name)}
    given["allow_hosts"] = sorted({*inherited.allow_hosts, *settings.allow_hosts})
    os.environ[_VARIABLE] = json.dumps(json.loads(before) | given, default=os.path.abspath)
    try:
        yield
    finally:
        os.environ[_VARIABLE] = before


def current_storage() -> StorageSettings:
    return _parse(os.environ.get(_VARIABLE, "{}"))


def may_use_network() -> bool:
    return bool(current_storage().allow_hosts)


def is_allowed(url: str) -> bool:
    scheme, _, name = host_of(url).partition("://")
    return scheme in SCHEMES and not {name, host_of(url)}.isdisjoint(current_storage().allow_hosts)


def check_allowed(url: str) -> None:
    refuse_secrets(url)
    if host_of(url).partition(":")[0] not in SCHEMES:
        raise StorageError(f"{url} is of a kind that is not read", f"Give a URL of {', '.join(SCHEMES)}")
    if not is_allowed(url):
        raise StorageError(
            f"{url} is on a host that the command line does not name",
            f"If you trust it, add --allow-hosts {host_of(url)}",
        )


@lru_cache(4)
def _parse(text: str) -> StorageSettings:
    settings = from_dict(StorageSettings, json.loads(text))
    return replace(settings, storage_cache=settings.storage_cache and Path(settings.storage_cache))
