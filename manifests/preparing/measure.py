"""Compare cuts with their audio: find lengths, store audio that lhotse could not read, and cut long recordings."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

from msgspec.structs import replace

from manifests.output import STORED_AUDIO_FOLDER
from manifests.settings import PrepareSettings
from zipssl.audio import io
from zipssl.audio.rates import FBANK_WINDOW_SAMPLES, SAMPLE_RATE
from zipssl.audio.vad import split_at_pauses
from zipssl.data.cut import Cut, file_stem, folder_of, hash_text
from zipssl.data.lhotse_audio import stream_cut
from zipssl.data.lhotse_format import entry_of, move_audio, plain_parts, written_entry
from zipssl.data.lhotse_sources import address_of, commands_in, set_address, sources_in, to_json
from zipssl.errors import AudioError
from zipssl.storage.address import as_member, is_local_file, split_container
from zipssl.storage.settings import check_allowed
from zipssl.urls import is_url

_MAX_OVERSHOOT_S = 0.5  # Kaldi and lhotse both let a segment end this far past its recording.
_MIN_DURATION_S = FBANK_WINDOW_SAMPLES / SAMPLE_RATE
_MIN_PIECE_S = 0.5  # A shorter piece is only a click or a breath, with silence around it.
_KIND = re.compile(r'"(?:name|type)":\s*"(\w+)"')  # the transforms and the types of cut in an entry


class Measurer:
    """Safe to call from several threads."""

    def __init__(self, settings: PrepareSettings, scratch: Path) -> None:
        self._store = Path(os.path.abspath(settings.manifest_dir)) / STORED_AUDIO_FOLDER
        self._settings, self._scratch = settings, scratch
        self._locks = [threading.Lock() for _ in range(64)]
        self._rendered_kinds: set[frozenset[str]] = set()
        self._recording = lru_cache(1 << 14)(self._find_recording)

    def measure(self, cut: Cut) -> list[Cut] | AudioError:
        """The cut with its length and its file's format filled in, or its pieces, or why its audio is unusable."""
        try:
            if cut.entry and self._settings.allow_commands:
                self._run_commands(cut)
            self._measure_rendered(cut) if cut.is_rendered else self._measure_plain(cut)
            assert cut.duration_s is not None
            is_kept_whole = cut.duration_s <= self._settings.max_cut_duration or cut.text or cut.labels
            is_mix = cut.is_rendered and "start" not in entry_of(cut)
            return [cut] if is_kept_whole or is_mix else self._pieces(cut)
        except AudioError as error:
            return error

    def _measure_plain(self, cut: Cut) -> None:
        is_exact = cut.info is not None  # lhotse's durations are exact, and those of other manifests may be rounded.
        if is_url(cut.audio):
            check_allowed(split_container(cut.audio)[0])
        if not (cut.checksum or (is_exact and self._settings.trust_manifests)):
            audio, cut.info = self._recording(cut.audio, cut.is_command)
            if audio != cut.audio:
                # The original's folder counted as its speaker, and the stored copy lies in another.
                group = None if cut.speaker else cut.id if cut.is_command else Path(folder_of(cut.audio)).name
                cut.speaker, cut.speaker_group = (cut.speaker, group) if cut.entry else (cut.speaker or group, None)
                cut.original, cut.audio, cut.is_command = cut.audio, audio, False
        cut.duration_s = _fitted_duration(cut, is_exact)

    def _measure_rendered(self, cut: Cut) -> None:
        """The files of every cut are checked, but only the first cut of each kind is rendered, which is slow."""
        entry, parts = entry_of(cut), plain_parts(cut)
        files = [address_of(*each) for each in sources_in(entry)]
        for file in filter(is_url, files):
            check_allowed(split_container(file)[0])
        for part in parts:
            if not self._settings.trust_manifests:
                part.info = self._recording(part.audio, False)[1]
                _check_span(part)
        cut.info = (parts[0].info if parts else None) or io.AudioInfo(
            SAMPLE_RATE, io.to_samples(cut.duration_s or 0), 1
        )
        kind = frozenset(_KIND.findall(cut.entry or ""))
        if kind not in self._rendered_kinds:
            next(stream_cut(cut))
            self._rendered_kinds.add(kind)

    def _run_commands(self, cut: Cut) -> None:
        """Those of its other channels and fields too, as no command is written."""
        entry = written_entry(cut)
        for source, command in commands_in(entry):
            set_address(None, source, self._recording(command, True)[0])
            cut.entry = to_json(entry)
        if cut.is_rendered:
            move_audio(cut, str)

    def _pieces(self, cut: Cut) -> list[Cut]:
        blocks = stream_cut(cut)
        pieces = []
        for start, samples in split_at_pauses(blocks, self._settings.max_cut_duration):
            if len(samples) >= _MIN_PIECE_S * SAMPLE_RATE:
                start_s = round(cut.start_s + start / SAMPLE_RATE, 8)
                name = f"{cut.id}-{round(start_s * 1000):08d}"
                piece = replace(cut, id=name, start_s=start_s, duration_s=len(samples) / SAMPLE_RATE)
                piece.duration_s = piece.duration_s if cut.is_rendered else _fitted_duration(piece, is_exact=True)
                pieces.append(piece)
        if not pieces:
            raise AudioError(f"{cut.audio} holds only silence.", "Replace or remove the file.")
        return pieces

    def _find_recording(self, audio: str, is_command: bool) -> tuple[str, io.AudioInfo]:
        if not audio.isascii() and audio != audio.encode(errors="replace").decode():
            raise AudioError(f"The name of {audio!a} is not UTF-8, so no manifest can hold it.", "Rename the file.")
        if is_command:
            audio = self._stored("command", f"{os.getcwd()} {audio}", partial(_run, audio))
        elif not (is_url(audio) or os.path.isfile(container := split_container(audio)[0])):
            raise AudioError(
                f"The audio file {container} does not exist.", "If the audio has moved, pass --audio-root."
            )
        elif not is_local_file(audio):
            pass  # It is read in place, whatever its format.
        elif not os.access(audio, os.R_OK):
            raise AudioError(f"{audio} cannot be read.", "Check its permissions.")
        elif not io.is_portable(audio):
            audio = self._stored(file_stem(audio), _identity(audio), lambda _: audio)
        return audio, io.probe_audio(audio)

    def _stored(self, stem: str, identity: str, make: Callable[[Path], Path | str]) -> str:
        """A FLAC copy of the file that `make` returns, given a scratch path. A repeated run finds the copy again."""
        key = hash_text(identity)
        target = self._store / f"{key:016x}"[:2] / f"{stem[:50]}-{key:016x}.flac"
        with self._locks[key % len(self._locks)]:
            if not target.exists():
                with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                    flac = Path(scratch) / "audio.flac"
                    io.convert_to_flac(make(Path(scratch) / "output"), flac)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    flac.replace(target)
        return str(target)


def _identity(audio: str) -> str:
    return f"{audio} {os.stat(audio).st_size} {os.stat(audio).st_mtime_ns}"


def _run(command: str, output: Path) -> Path:
    with output.open("wb") as file:
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE, check=False
        )
    if done.returncode or output.stat().st_size == 0:
        complaint = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
        cause = f"The command `{command}` gave no audio ({complaint[-1]})."
        raise AudioError(cause, "Install what it needs, and work in the folder that it expects.")
    return output


def _check_span(cut: Cut) -> float:
    """Returns the seconds from the cut's start to the end of its file."""
    assert cut.info is not None
    rate, num_samples, num_channels = cut.info
    if cut.channel is not None and cut.channel >= num_channels:
        raise AudioError(f"{cut.audio} has no channel {cut.channel}: it has {num_channels}.", "Count channels from 0.")
    rest_s = (num_samples - io.to_samples(cut.start_s, rate)) / rate
    duration_s = rest_s if cut.duration_s is None else cut.duration_s
    if duration_s > rest_s + _MAX_OVERSHOOT_S or rest_s < 0:
        raise AudioError(
            f"{cut.audio} lasts {num_samples / rate:.2f} s, but cut {cut.id} runs from {cut.start_s:.2f} s "
            f"to {cut.start_s + max(duration_s, 0):.2f} s.",
            "Correct the times, which are read as seconds unless named like start_ms, or restore the file.",
        )
    return rest_s


def _fitted_duration(cut: Cut, is_exact: bool) -> float:
    """The cut's duration, clipped to the end of its file."""
    assert cut.info is not None
    rest_s = _check_span(cut)
    duration_s = rest_s if cut.duration_s is None else cut.duration_s
    is_rounded_whole = not is_exact and cut.start_s == 0 and duration_s > rest_s - io.LENGTH_TOLERANCE_S
    # A cut that was packed has whole samples, and keeps the duration that it had before.
    slack_s = 0.5 / cut.info.sample_rate + 1e-9 if as_member(cut.audio) else 0.0
    if is_rounded_whole or duration_s > rest_s + slack_s:
        duration_s = rest_s
    if duration_s < _MIN_DURATION_S:
        raise AudioError(f"Cut {cut.id} of {cut.audio} lasts only {duration_s:.3f} s.", "Replace or remove it.")
    return duration_s
