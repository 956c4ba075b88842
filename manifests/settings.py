"""The flags of `manifests.prepare` and `manifests.check`."""

from dataclasses import dataclass
from pathlib import Path

from zipssl.config import option
from zipssl.paths import MANIFEST_DIR


@dataclass(frozen=True)
class PrepareSettings:
    """Read one corpus or several, in any supported format, and write lhotse cuts for train, dev and test."""

    source: tuple[Path, ...] = option(
        (), "folders, manifests, tables, archives or audio files, or their URLs", positional=True
    )
    dev: tuple[Path, ...] = option((), "a dev source; may be repeated. By default some is held out", repeatable=True)
    test: tuple[str, ...] = option((), "[NAME=]SOURCE, for cuts_test[_NAME].jsonl.gz; may be repeated", repeatable=True)
    recipe: str | None = option(None, "read the sources with this lhotse recipe, as in aishell or 'mls --flac'")
    language: str | None = option(None, "the language of the cuts for which the corpus gives none")
    manifest_dir: Path = option(MANIFEST_DIR, "where to write the cuts")
    dev_fraction: float = option(
        0.05,
        "share of the audio to hold out, and twice that of the transcripts; 2 h at most; 0 for noise cuts",
        at_least=0,
        at_most=0.25,
    )
    seed: int = option(0, "chooses the held-out set", at_least=0, at_most=2**63)
    max_cut_duration: float = option(
        30.0, "seconds; longer untranscribed audio is cut at pauses, and its silence dropped", at_least=1
    )
    pack: bool = option(False, "copy the audio into Shar archives in the manifest dir, and read it from there")
    keep_copies: bool = option(False, "keep mixed, padded and perturbed cuts whose original is there too", "reading")
    audio_root: Path | None = option(None, "where the audio is now, if it is not found", "reading")
    encoding: str | None = option(None, "of all text without a byte-order mark, such as cp1252 or gbk", "reading")
    columns: tuple[str, ...] = option(
        (), "a table's columns, if they are not recognised, as in path=Datei,text=Satz or text=4", "reading"
    )
    corpus_splits: bool = option(True, "keep the splits that folders, manifests and columns name", "reading")
    allow_commands: bool = option(False, "run the shell commands in a manifest, and store their audio", "reading")
    import_labels: bool = option(True, "keep the k-means labels that come with the corpus", "reading")
    max_bad_fraction: float = option(
        0.05, "share of the cuts that may be skipped for missing or unreadable audio", "reading", at_least=0, at_most=1
    )
    trust_manifests: bool = option(False, "do not open audio whose length a lhotse manifest gives", "reading")
    num_workers: int = option(4, "threads that read audio", "reading", at_least=1)


@dataclass(frozen=True)
class CheckSettings:
    """List every fault in the cuts, their audio and their labels. The exit status is 1 if any is left."""

    manifest_dir: Path = option(MANIFEST_DIR, "holds the train, dev and test cuts")
    cuts: Path | None = option(None, "check this lhotse cuts file instead")
    label_dir: Path | None = option(None, "labels to check too (default: MANIFEST_DIR/labels, if it exists)")
    clean_dir: Path | None = option(None, "write the cuts that have no fault into this folder", aliases=["--out"])
    read_audio: bool = option(True, "decode every cut, to find NaN, silence and damage; 0 reads only headers")
    max_listed: int = option(1000, "faults of each kind that are listed; all are counted", at_least=0)
    num_workers: int = option(4, "threads that read audio", at_least=1)
