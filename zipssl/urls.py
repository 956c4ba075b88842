"""URLs where paths are expected."""

import re
from pathlib import Path, PosixPath
from typing import Self

from zipssl.errors import StorageError

SCHEMES = ("s3", "gs", "https", "http")
_URL = re.compile(r"(?!file:)([a-z][a-z0-9+]+)://([^/?#]*)", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(://[^\s?]*\?)[^\s'"]+""")


def is_url(text: str) -> bool:
    return not text.startswith("/") and bool(_URL.match(text))


def host_of(url: str) -> str:
    """The scheme and the host or bucket, as in `s3://speech` or `https://example.org:8443`."""
    match = _URL.match(url)
    assert match is not None
    return match[0].lower()


def without_secrets(text: str) -> str:
    """The text with the user, the password and the query of each URL hidden."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", text))


def refuse_secrets(url: str) -> None:
    """URLs are written into manifests and logs, so they must hold nothing that grants access."""
    if "@" in host_of(url) or "=" in url.partition("?")[2] or ("?" in url and host_of(url).startswith("http")):
        raise StorageError(
            f"{without_secrets(url.partition('?')[0] + '?x' * ('?' in url))} has a user name or a query, which may "
            "hold credentials",
            "Give the plain URL. Credentials are read from the environment, ~/.aws, gcloud's files and ~/.netrc",
        )


class UrlPath(PosixPath):
    """A URL in a setting that takes paths. It is already absolute, and keeps its two slashes."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self


def as_path(text: str) -> Path:
    return UrlPath(text) if is_url(text) and text.partition(":")[0].lower() in SCHEMES else Path(text).expanduser()
