"""`transcribe --stream`: text while the audio is still arriving."""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zipssl.asr.streaming.segments import ENDPOINT_SILENCE_S, LONGEST_SEGMENT_S, Segment, join_segments
from zipssl.asr.transcript import Transcript
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.config import option
from zipssl.errors import UserError

if TYPE_CHECKING:
    from zipssl.asr.recognizer import Recognizer

FORMAT_VERSION = 1
STANDARD_INPUT = Path("-")
_GROUP = "streaming"
_CLEAR_LINE = "\r\x1b[K"


@dataclass(frozen=True)
class LiveSettings:
    stream: Path | None = option(
        None, "`-` for standard input, a named pipe or a file: print text as a causal model hears it", _GROUP
    )
    sample_rate: int = option(SAMPLE_RATE, "of raw 16-bit mono samples; WAV states its own", _GROUP, at_least=1000)
    endpoint_silence: float = option(ENDPOINT_SILENCE_S, "seconds without a token that end a line", _GROUP, above=0)
    longest_segment: float = option(LONGEST_SEGMENT_S, "seconds after which a line ends anyway", _GROUP, above=0)

    def __post_init__(self) -> None:
        if self.stream == STANDARD_INPUT and sys.stdin.isatty():
            raise UserError(
                "--stream - reads audio from a pipe, and there is none.", "Try `arecord -f cd | zipssl ...`."
            )


class LiveAudio:
    """The results of the stream that `--stream` names."""

    def __init__(self, recognizer: "Recognizer", settings: LiveSettings) -> None:
        self._settings, self._duration_s = settings, 0.0
        self._stream = recognizer.stream(
            endpoint_silence_s=settings.endpoint_silence, longest_segment_s=settings.longest_segment
        )

    def results(self) -> Iterator[Segment]:
        """Ctrl-C is how a microphone ends, so the words so far still become final."""
        try:
            for samples, rate in self._blocks():
                self._duration_s += len(samples) / rate
                yield from self._stream.accept(samples, rate)
        except KeyboardInterrupt:
            pass
        yield from self._stream.finish()

    def transcript(self) -> Transcript:
        finals = [segment for segment in self.results() if segment.is_final]
        return join_segments(finals, self._duration_s)

    def lines(self, as_json: bool) -> Iterator[str]:
        """As JSON, every result. As text, the final ones; a terminal also shows the partial text."""
        for segment in self.results():
            if as_json:
                yield json.dumps({"format_version": FORMAT_VERSION, **asdict(segment)}, ensure_ascii=False)
                continue
            if sys.stderr.isatty():
                partial = "" if segment.is_final else segment.text[-(shutil.get_terminal_size().columns // 2) :]
                print(_CLEAR_LINE + partial, end="", file=sys.stderr, flush=True)
            if segment.is_final and segment.text:
                yield segment.text

    def _blocks(self) -> Iterable[tuple[np.ndarray, int]]:
        from zipssl.asr.streaming.pipe import read_pipe
        from zipssl.audio.io import stream_audio

        path = self._settings.stream
        assert path is not None
        if path != STANDARD_INPUT and path.is_file():
            yield from ((block, SAMPLE_RATE) for block in stream_audio(path))
            return
        with open(sys.stdin.fileno() if path == STANDARD_INPUT else path, "rb", closefd=path != STANDARD_INPUT) as pipe:
            yield from read_pipe(pipe, self._settings.sample_rate)
