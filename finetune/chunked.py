"""`decode` with a causal model: the cuts go through real streams, which also gives the delay of their words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.streaming.delay import TimedWord, WordDelay, delays_s, shown_words, summarise
from zipssl.asr.streaming.segments import Segment, join_segments
from zipssl.asr.text import Normalisation
from zipssl.asr.transcript import Transcript
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.ctm import ctm_lines
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import warn

if TYPE_CHECKING:
    from finetune.references import References
    from zipssl.asr.loading import SavedModel
    from zipssl.asr.recognizer import Recognizer


class ChunkResult(TypedDict):
    chunk_size: int
    left_context_frames: int
    description: str
    word_delay: WordDelay | None  # None without streams: for an unlimited context, or the attention decoder


class ChunkedDecoding:
    """Decodes one set. Without a limited `--chunk-size` it is the recogniser's own pass."""

    def __init__(
        self, saved: "SavedModel", recognizer: "Recognizer", references: "References", word_times: Path | None
    ) -> None:
        self._saved, self._recognizer, self._references = saved, recognizer, references
        self._word_times, self._shown = word_times, list[list[TimedWord]]()
        self._is_streamed = recognizer.is_chunked and recognizer.can_stream
        if word_times and not self._is_streamed:
            raise UserError(
                "--word-times is for the delay of a stream, and none is decoded.",
                "Give a causal model with --chunk-size, such as 32, and search its CTC or transducer head.",
            )
        self._true_ends = read_word_ends(word_times, saved.record.normalisation) if word_times else None

    @property
    def file_suffix(self) -> str:
        chunking = self._recognizer.chunking
        return f"-chunk{chunking.size}-left{chunking.left_context}" if chunking and self._recognizer.is_chunked else ""

    def transcripts(self, clips: Iterable[np.ndarray]) -> Iterator[Transcript]:
        recognizer = self._recognizer
        if not self._is_streamed:
            yield from recognizer.recognize_all([clip] for clip in clips)
            return
        for batch in batches(enumerate(clips), recognizer.max_duration_s):
            pieces = {recognizer.stream(): clip for _, clip in batch}
            during, at_end = recognizer.accept(pieces), recognizer.accept(dict.fromkeys(pieces))
            for stream, clip in pieces.items():
                results: list[Segment] = during[stream] + at_end[stream]
                self._shown.append(list(shown_words(results)))
                yield join_segments(results, len(clip) / SAMPLE_RATE)

    def result(self) -> ChunkResult | None:
        """Call it after `transcripts`. None unless the model is causal."""
        if (chunking := self._recognizer.chunking) is None:
            return None
        return {
            "chunk_size": chunking.size,
            "left_context_frames": chunking.left_context,
            "description": chunking.describe(self._saved.model.encoder.config.input_spec.rate_hz),
            "word_delay": self._word_delay() if self._is_streamed else None,
        }

    def _word_delay(self) -> WordDelay | None:
        references = self._references
        if self._true_ends is None:
            spoken, against = self._own_ends(), "the model's own times with its widest context"
        else:
            ids = [references.corpus.cut_id(row) for row in references.rows]
            spoken, against = [self._true_ends.get(cut_id, []) for cut_id in ids], str(self._word_times)
            if not any(spoken):
                warn(f"{self._word_times} has no cut of {references.name}, whose ids are like {ids[0]}")
        return summarise([each for pair in zip(spoken, self._shown, strict=True) for each in delays_s(*pair)], against)

    def _own_ends(self) -> list[list[TimedWord]]:
        from zipssl.asr.recognizer import Recognizer

        streaming = self._recognizer
        whole = Recognizer(self._saved, SearchSettings(head=streaming.head), streaming.device, streaming.max_duration_s)
        transcripts = whole.recognize_all([clip] for clip in self._references.clips())
        return [[(word.word, word.end) for word in transcript.words] for transcript in transcripts]


def read_word_ends(path: Path, normalisation: Normalisation) -> dict[str, list[TimedWord]]:
    """By cut id. Of an entry that becomes several words, only the last has a known end."""
    ends: dict[str, list[TimedWord]] = defaultdict(list)
    for line in sorted(ctm_lines(TextFile(path), "WORD")):
        ends[line.cut_id] += [(word, line.end_s) for word in normalisation(line.symbol).split()[-1:]]
    return ends


def describe_chunks(result: ChunkResult | None) -> list[str]:
    if result is None:
        return []
    if not (delay := result["word_delay"]):
        return [f"Decoded on {result['description']}" + "; see --chunk-size" * (result["chunk_size"] < 0)]
    mean, median, high = (round(1000 * each) for each in (delay["mean"], delay["median"], delay["percentile_90"]))
    return [
        f"Streamed in {result['description']}",
        f"A word shows {mean} ms after its end (median {median}, 90th percentile {high}), by {delay['against']}",
    ]
