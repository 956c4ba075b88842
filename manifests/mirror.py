"""A corpus at a URL, as a local tree that every reader understands: its text files, and empty files for the rest."""

import os
import re
from contextlib import suppress
from pathlib import Path

from manifests.threads import map_in_threads
from zipssl.data.cut import has_audio_suffix
from zipssl.errors import UserError
from zipssl.storage.remote import CONNECTIONS, download, list_objects, size_of
from zipssl.urls import is_url

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_SHARDS = 1_000_000
_FOLDER = ".mirror-of-urls"
_TEXT_SUFFIXES = (
    *("", ".txt", ".text", ".lab", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".yaml", ".yml", ".scp", ".gz"),
    *(".wrd", ".ltr", ".km", ".trn", ".srt", ".vtt", ".data", ".list", ".lst", ".transcription", ".stm", ".textgrid"),
)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expand_shards(pattern: str) -> list[str]:
    """WebDataset's `shard-{000..099}.tar`. A web server cannot be listed, so its shards are named in this way."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    numbers, rests = range(int(match[1]), int(match[2]) + 1), expand_shards(pattern[match.end() :])
    if not 0 < len(numbers) * len(rests) <= MAX_SHARDS:
        raise UserError(f"{pattern} names no shard, or over {MAX_SHARDS:,}.", "Give {FIRST..LAST}.")
    width = len(match[1])
    return [f"{pattern[: match.start()]}{number:0{width}}{rest}" for number in numbers for rest in rests]


def make_mirror(url: str, scratch: Path) -> Path:
    """Returns the path that stands for `url`."""
    named = expand_shards(url)
    listed = list_objects(url) if named == [url] else []
    wanted = dict.fromkeys(listed or named, True)  # whether it must exist
    if listed in ([], [url]):
        wanted = {other: False for each in named for other in _companions(each)} | wanted

    def copy(url: str) -> None:
        target, name = mirrored(url, scratch), url.rpartition("/")[2].lower()
        is_stored = has_audio_suffix(name) or name.endswith((*TAR_SUFFIXES, ".parquet"))
        if ".." in url.split("/") or not (is_stored or not listed[1:] or os.path.splitext(name)[1] in _TEXT_SUFFIXES):
            return
        with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # A bucket may have both a and a/b.
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                if is_stored and not wanted[url]:  # lhotse also numbers the parts of plain cuts, which have no tar.
                    size_of(url)
                target.touch() if is_stored else download(url, target)
            except FileNotFoundError:
                target.unlink(missing_ok=True)
                if wanted[url]:
                    remedy = "Check the URL. On a web server give a file, or shards as in shard-{000..099}.tar."
                    raise UserError(f"{url} does not exist.", remedy) from None

    for _ in map_in_threads(copy, iter(wanted), CONNECTIONS):
        pass
    return mirrored(url, scratch)


def mirrored(url: str, scratch: Path) -> Path:
    return Path(os.path.abspath(scratch)) / _FOLDER / url.replace("://", "/", 1)


def is_mirrored(path: Path | str) -> bool:
    return f"/{_FOLDER}/" in str(path)


def unmirrored(path: str) -> str:
    """The URL that a path in a mirror stands for. Any other is unchanged."""
    _, found, rest = path.partition(f"/{_FOLDER}/")
    return rest.replace("/", "://", 1) if found and not is_url(path) else path


def unmirrored_text(text: str, scratch: Path) -> str:
    return re.sub(re.escape(f"{mirrored('', scratch)}/") + r"(\w+)/", r"\1://", text)


def _companions(url: str) -> list[str]:
    """The files that a reader looks for beside this one."""
    folder, _, name = url.rpartition("/")
    stem, _, suffix = name.rpartition(".")
    names = []
    if suffix == "scp":
        names = ["text", "segments", "utt2spk", "reco2file_and_channel"]
    elif suffix == "tsv":
        names = [f"{stem}.{other}" for other in ("wrd", "ltr", "km")]
    elif shard := re.fullmatch(r"(?:cuts|recording)(\.\d+)\.(?:jsonl(?:\.gz)?|tar)", name):
        names = [f"recording{shard[1]}.tar" if name.startswith("cuts") else f"cuts{shard[1]}.jsonl.gz"]
    elif ".json" in name:
        names = [name.replace("recording", "supervision"), name.replace("supervision", "recording")]
    return [f"{folder}/{each}" for each in names if each != name]
