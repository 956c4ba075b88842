"""Compare cuts with their audio: find lengths, store audio that lhotse could not read, and cut long recordings."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import soundfile
from msgspec.structs import replace

from manifests.output import STORED_AUDIO_FOLDER
from manifests.settings import PrepareSettings
from zipssl.audio import io
from zipssl.audio.rates import FBANK_WINDOW_SAMPLES, SAMPLE_RATE
from zipssl.audio.vad import split_at_pauses
from zipssl.data.cut import Cut, file_stem, folder_of, hash_text
from zipssl.errors import AudioError

_MAX_OVERSHOOT_S = 0.5  # Kaldi and lhotse both let a segment end this far past its recording.
_MIN_DURATION_S = FBANK_WINDOW_SAMPLES / SAMPLE_RATE
_MIN_PIECE_S = 0.5  # A shorter piece is only a click or a breath, with silence around it.

_Mix = tuple[tuple[str, int], ...]


class Measurer:
    """Safe to call from several threads."""

    def __init__(self, settings: PrepareSettings, scratch: Path) -> None:
        self._store = Path(os.path.abspath(settings.manifest_dir)) / STORED_AUDIO_FOLDER
        self._settings, self._scratch = settings, scratch
        self._locks = [threading.Lock() for _ in range(64)]
        self._recording = lru_cache(1 << 14)(self._find_recording)

    def measure(self, cut: Cut) -> list[Cut] | AudioError:
        """The cut with its length and its file's format filled in, or its pieces, or why its audio is unusable."""
        is_exact = cut.info is not None  # lhotse's durations are exact, and those of other manifests may be rounded.
        try:
            if cut.mix or not (is_exact and self._settings.trust_manifests):
                audio, cut.info = self._recording(cut.audio, cut.is_command, cut.mix)
                if audio != cut.audio:
                    # The original's folder counted as its speaker, and the stored copy lies in another.
                    cut.speaker = cut.speaker or (cut.id if cut.is_command else Path(folder_of(cut.audio)).name)
                    cut.original, cut.audio, cut.is_command = cut.audio, audio, False
            cut.duration_s = _fitted_duration(cut, is_exact)
            is_kept_whole = cut.duration_s <= self._settings.max_cut_duration or cut.text or cut.labels
            return [cut] if is_kept_whole else self._pieces(cut)
        except AudioError as error:
            return error

    def _pieces(self, cut: Cut) -> list[Cut]:
        blocks = io.stream_audio(cut.audio, cut.start_s, cut.duration_s, cut.channel)
        pieces = []
        for start, samples in split_at_pauses(blocks, self._settings.max_cut_duration):
            if len(samples) >= _MIN_PIECE_S * SAMPLE_RATE:
                start_s = round(cut.start_s + start / SAMPLE_RATE, 8)
                name = f"{cut.id}-{round(start_s * 1000):08d}"
                piece = replace(cut, id=name, start_s=start_s, duration_s=len(samples) / SAMPLE_RATE)
                piece.duration_s = _fitted_duration(piece, is_exact=True)
                pieces.append(piece)
        if not pieces:
            raise AudioError(f"{cut.audio} holds only silence.", "Replace or remove the file.")
        return pieces

    def _find_recording(self, audio: str, is_command: bool, mix: _Mix) -> tuple[str, io.AudioInfo]:
        if not audio.isascii() and audio != audio.encode(errors="replace").decode():
            raise AudioError(f"The name of {audio!a} is not UTF-8, so no manifest can hold it.", "Rename the file.")
        if is_command:
            audio = self._stored("command", f"{os.getcwd()} {audio}", partial(_run, audio))
        elif missing := [file for file in [audio, *(file for file, _ in mix)] if not os.path.isfile(file)]:
            remedy = "If the audio has moved, pass --audio-root."
            raise AudioError(f"The audio file {missing[0]} does not exist.", remedy)
        elif mix:
            identity = " ".join(f"{_identity(file)} {channel}" for file, channel in mix)
            audio = self._stored(file_stem(audio), identity, partial(_mix_channels, mix))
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


def _mix_channels(mix: _Mix, output: Path) -> Path:
    total = np.zeros(0, np.float32)
    for file, channel in mix:
        samples = io.read_audio(file, channel=channel)
        total = np.pad(total, (0, max(0, len(samples) - len(total))))
        total[: len(samples)] += samples / len(mix)
    soundfile.write(output, total, SAMPLE_RATE, "FLOAT", format="RF64")
    return output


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


def _fitted_duration(cut: Cut, is_exact: bool) -> float:
    """The cut's duration, clipped to the end of its file."""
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
    is_rounded_whole = not is_exact and cut.start_s == 0 and duration_s > rest_s - io.LENGTH_TOLERANCE_S
    if is_rounded_whole or duration_s > rest_s:
        duration_s = rest_s
    if duration_s < _MIN_DURATION_S:
        raise AudioError(f"Cut {cut.id} of {cut.audio} lasts only {duration_s:.3f} s.", "Replace or remove it.")
    return duration_s
