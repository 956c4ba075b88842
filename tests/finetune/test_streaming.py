"""Streams, against the masked pass over whole recordings, on the language of tones."""

import io
import json
import select
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zipssl
from finetune import decode, transcribe
from tests.finetune import tones
from tests.support import environment
from zipssl.asr.streaming.audio import PieceReader, Windows
from zipssl.asr.streaming.delay import shown_words
from zipssl.asr.streaming.pipe import read_pipe
from zipssl.asr.streaming.segments import Segment, join_segments
from zipssl.asr.transcript import Word
from zipssl.audio.fbank import fbank
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.io import resample
from zipssl.data.waveforms import encoder_inputs
from zipssl.errors import UserError

SEARCHES = [
    {"head": "ctc"},
    {"head": "transducer"},
    {"decoding_method": "prefix_beam_search"},
    {"decoding_method": "modified_beam_search"},
]
SENTENCE = "cab ƒa bcƒ ab c ba"


def streamed(recognizer, audio, piece_size, rate=16000, **options):
    stream = recognizer.stream(rate, **options)
    pieces = (audio[start : start + piece_size] for start in range(0, len(audio), piece_size))
    return [segment for piece in pieces for segment in stream.accept(piece)] + stream.finish()


def plain(results):
    """Without the confidences, whose last digits depend on the batch."""
    return [(each.text, each.start, each.end, each.is_final, each.emitted, spans(each)) for each in results]


def spans(result):
    return [(word.word, word.start, word.end) for word in result.words]


def finals(results):
    return [segment for segment in results if segment.is_final]


def pause(seconds):
    return (0.002 * np.random.default_rng(0).standard_normal(round(16000 * seconds))).astype(np.float32)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_any_split_and_rate_gives_the_masked_passes_words_and_times(causal_checkpoint, search, device):
    recognizer = zipssl.load_recognizer(causal_checkpoint, chunk_size=16, device=device, **search)
    for rate in (16000, 44100):
        audio = tones.speak(SENTENCE, rate)[0]
        whole, results = recognizer.recognize(audio, rate), streamed(recognizer, audio, len(audio), rate)
        assert len(whole.words) > 4 and [spans(each) for each in finals(results)] == [spans(whole)]
        assert len(results) > 5 and all(each.end <= each.emitted < each.end + 0.02 for each in results)
        assert streamed(recognizer, audio, 97, rate) == streamed(recognizer, audio, 7001, rate) == results


@pytest.mark.parametrize("frontend", [{}, {"frontend": "waveform", "extractor_mode": "layer_norm"}], ids=str)
def test_the_frames_equal_the_masked_passes_to_the_very_end(tmp_path, frontend, monkeypatch):
    model = tones.untrained(causal=True, **frontend)
    for name, weight in model.named_parameters():
        weight.data.normal_(0, 0.3) if "depthwise" in name else None
    recognizer = zipssl.load_recognizer(tones.save(model, tmp_path / "m.pt"), chunk_size=8, left_context_frames=20)
    model.encoder.chunking, seen = recognizer.chunking, []
    search = recognizer._stream_decoder.search
    monkeypatch.setattr(type(search), "advance", lambda *call: seen.append(call[2][0, : call[3][0]].cpu()))
    for length in (720, 2559, 2680, 5120, 5361, 30000):
        audio = tones.speak(SENTENCE)[0][:length]
        seen.clear()
        streamed(recognizer, audio, 333)
        masked = model.encoder(*encoder_inputs([audio], model.encoder.config.input_spec)).frames[0]
        torch.testing.assert_close(torch.cat(seen), masked, atol=1e-4, rtol=0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3000), max_size=8), st.sampled_from([0, 13]))
def test_windows_are_slices_of_the_whole_recordings_filterbank(sizes, overlap):
    audio = np.random.default_rng(0).standard_normal(sum(sizes)).astype(np.float32)
    windows, found = Windows(InputSpec(True, 320, 560), 8 + overlap, 8), []
    for piece in [*np.split(audio, np.cumsum(sizes, dtype=int)), None]:
        windows.add(piece) if piece is not None else setattr(windows, "has_ended", True)
        while windows.is_ready:
            found.append(windows.pop())
    whole = fbank(audio)
    assert len(found) == -(-(len(whole) // 2) // 4)
    for step, window in enumerate(found):
        np.testing.assert_allclose(window, whole[8 * step :][: 8 + overlap], atol=1e-4)


def test_pieces_may_be_bytes_or_channels_in_either_layout_and_may_change_rate():
    pcm = np.random.default_rng(0).integers(-9000, 9000, 2000).astype(np.int16)
    wanted, stereo = resample(pcm / 32768, 8000, 16000), np.stack([pcm + 5, pcm - 5])

    def read(*pieces):
        reader = PieceReader(8000)
        return np.concatenate([*map(reader.read, pieces), reader.flush()])

    np.testing.assert_allclose(read(pcm.tobytes()[:7], b"", pcm.tobytes()[7:]), wanted, atol=1e-6)
    np.testing.assert_allclose(read(*np.split(stereo.T, [1, 3, 900, 901])), wanted, atol=1e-6)
    np.testing.assert_allclose(read(*torch.tensor(stereo).split([900, 1, 2, 1097], dim=1)), wanted, atol=1e-6)
    reader = PieceReader(8000)
    both = np.concatenate([reader.read(pcm), reader.read(pcm, 16000)])
    np.testing.assert_allclose(both, np.concatenate([wanted, pcm / 32768]), atol=1e-6)


@pytest.mark.parametrize("search", SEARCHES[1:3], ids=str)
def test_streams_that_join_and_leave_a_batch_get_what_they_would_alone(causal_checkpoint, texts, search, device):
    recognizer = zipssl.load_recognizer(causal_checkpoint, device=device, **search)
    clips = [tones.speak(text)[0] for text in texts[:5]]
    queues = {
        recognizer.stream(): [clip[:0]] * n + [*np.array_split(clip, 3 + n), None] for n, clip in enumerate(clips)
    }
    results = {stream: [] for stream in queues}
    while pieces := {stream: queue.pop(0) for stream, queue in queues.items() if queue}:
        for stream, new in recognizer.accept(pieces).items():
            results[stream] += new
    assert [plain(each) for each in results.values()] == [plain(streamed(recognizer, clip, 999)) for clip in clips]


@pytest.mark.parametrize("search", SEARCHES[:3], ids=str)
def test_endpoints_come_at_silences_and_never_cut_a_word(causal_checkpoint, search):
    recognizer = zipssl.load_recognizer(causal_checkpoint, chunk_size=8, **search)
    first, (second, second_spans) = tones.speak("cab ba")[0], tones.speak(SENTENCE)
    audio = np.concatenate([first, pause(3.2), second])
    one, two = finals(streamed(recognizer, audio, 1600))
    assert one.text == "cab ba" and 1.1 < one.emitted - one.words[-1].end < 1.5
    assert f"{one.text} {two.text}" == recognizer.transcribe(audio)
    assert two.words[-1].end == pytest.approx(len(first) / 16000 + 3.2 + second_spans[-1][1], abs=0.25)
    short = finals(streamed(recognizer, second, 1600, endpoint_silence_s=None, longest_segment_s=1.0))
    assert len(short) > 2 and join_segments(short, 0).text == recognizer.transcribe(second)
    assert all(before.end == after.start for before, after in pairwise(short))


def test_a_long_stream_holds_no_more_than_a_short_one(causal_checkpoint):
    stream = zipssl.load_recognizer(causal_checkpoint, chunk_size=64, decoding_method="prefix_beam_search").stream(
        longest_segment_s=3.0
    )
    audio, held = tones.speak(SENTENCE)[0], []
    tracemalloc.start()
    try:
        for _ in range(24):
            stream.accept(audio)
            own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/zipssl/asr/*")])
            held.append((sum(trace.size for trace in own.traces), sum(cache.numel() for cache in stream._caches)))
    finally:
        tracemalloc.stop()
    assert max(held[12:])[0] < 1.2 * max(held[:12])[0] and held[-1][1] == held[0][1]


@pytest.mark.parametrize("search", SEARCHES[2:], ids=str)
def test_hot_words_act_in_every_segment_of_their_own_stream(causal_checkpoint, search, tmp_path):
    recognizer = zipssl.load_recognizer(causal_checkpoint, beam_size=8, **search)
    audio = np.concatenate([tones.speak("ab cab")[0], pause(3.2), tones.speak("cab")[0]])
    streams = [recognizer.stream(), recognizer.stream(hotwords=["cabƒ :4"])]
    during, at_end = recognizer.accept(dict.fromkeys(streams, audio)), recognizer.accept(dict.fromkeys(streams))
    usual, favoured = ([each.text for each in finals(during[stream] + at_end[stream])] for stream in streams)
    assert " ".join(usual) == recognizer.transcribe(audio) and "cabƒ" not in " ".join(usual)
    assert len(favoured) > 1 and "cabƒ" in favoured[0] and "cabƒ" in favoured[-1]
    (path := tmp_path / "hot.txt").write_text("cabƒ :4\n", encoding="utf-8")
    from_file = zipssl.load_recognizer(causal_checkpoint, beam_size=8, hotwords_file=path, **search)
    assert [each.text for each in finals(streamed(from_file, audio, 999))] == favoured


def test_mistakes_are_refused_by_name(causal_checkpoint, tmp_path):
    load = zipssl.load_recognizer
    recognizer, offline = load(causal_checkpoint), tones.save(tones.untrained(), tmp_path / "m.pt")
    done = recognizer.stream()
    assert done.accept(np.zeros(100)) == done.finish() == done.finish() == []
    for message, action in {
        "not causal": lambda: load(offline).stream(),
        "--causal 1": lambda: load(offline, chunk_size=16),
        "multiples of 2": lambda: load(causal_checkpoint, chunk_size=7),
        "would grow": lambda: load(causal_checkpoint, left_context_frames=-1).stream(),
        "attention decoder cannot": lambda: load(causal_checkpoint, head="attention").stream(),
        "been finished": lambda: done.accept(np.zeros(100)),
        "NaN": lambda: recognizer.stream().accept(np.full(100, np.nan)),
        "another recogniser": lambda: load(causal_checkpoint).accept({recognizer.stream(): None}),
        "positive time": lambda: recognizer.stream(endpoint_silence_s=0),
    }.items():
        with pytest.raises(UserError, match=message):
            action()


def test_a_view_of_floats_is_not_read_as_bytes_and_hot_words_may_be_none(tmp_path):
    recognizer = zipssl.load_recognizer(tones.save(tones.untrained(causal=True), tmp_path / "m.pt"))
    audio, stream = tones.speak("cab ba")[0], recognizer.stream(hotwords=None)
    assert stream.accept(memoryview(audio)) + stream.finish() == streamed(recognizer, audio, len(audio))
    with pytest.raises(UserError, match="hotwords_file"):
        recognizer.stream(hotwords=tmp_path / "names.txt")


def test_a_batch_with_a_refused_piece_can_be_given_again_without_it(tmp_path):
    recognizer = zipssl.load_recognizer(tones.save(tones.untrained(causal=True), tmp_path / "m.pt"))
    audio, good, faulty, done = tones.speak("cab ba")[0], *(recognizer.stream() for _ in range(3))
    done.finish()
    for refused in ({faulty: np.full(9, np.nan)}, {done: audio}):
        with pytest.raises(UserError):
            recognizer.accept({good: audio} | refused)
    results = recognizer.accept({good: audio})[good] + good.finish()
    assert results and results == streamed(recognizer, audio, len(audio))


def test_a_word_is_shown_from_when_it_last_changed():
    def result(emitted, is_final, *words):
        return Segment("", tuple(Word(word, start, start + 0.1) for word, start in words), 0, 0, is_final, emitted)

    results = [result(1, False, ("a", 0)), result(2, False, ("ab", 0), ("c", 1)), result(3, False, ("ab", 0))]
    results += [result(4, False, ("ab", 0), ("c", 1)), result(5, True, ("ab", 0)), result(6, True, ("c", 1))]
    assert list(shown_words(results)) == [("ab", 2), ("c", 4)]


def test_decode_reports_the_errors_and_the_delay_at_a_chunk_size(causal_checkpoint, cuts, texts, tmp_path, result_of):
    lines = [
        f"clip{index:02} 1 {start} {end - start} {word.upper()}\n"
        for index, text in enumerate(texts)
        for word, (start, end) in zip(text.split(), tones.speak(text)[1], strict=True)
    ]
    (tmp_path / "words.ctm").write_text("".join(reversed(lines)), encoding="utf-16")

    def run(*flags):
        usual = ["--checkpoint", causal_checkpoint, "--cuts", cuts, "--out", tmp_path, "--head", "ctc"]
        return result_of(decode.COMMAND, *usual, *flags)

    short, long = (run("--chunk-size", size, "--word-times", tmp_path / "words.ctm") for size in (8, 32))
    delays = [each["streaming"]["word_delay"] for each in (short, long, run("--chunk-size", 8))]
    assert (
        short["wer"] <= 10 and short["results_file"] != long["results_file"] and delays[0]["words"] > 0.9 * len(lines)
    )
    assert abs(delays[0]["mean"]) < 0.16 and 0.1 < delays[1]["mean"] - delays[0]["mean"] < 0.3
    assert 0 < delays[2]["mean"] < 0.2 and "A word shows" in decode.describe(short)
    assert run()["streaming"]["word_delay"] is None and run("--chunk-size", 8, "--head", "attention")["wer"] < 100


def wav_bytes(samples, rate, subtype="PCM_16", kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 101))


@pytest.mark.parametrize(
    ("subtype", "kind"), [("PCM_16", "WAV"), ("PCM_U8", "WAV"), ("FLOAT", "WAV"), ("PCM_24", "WAVEX"), ("ULAW", "RF64")]
)
def test_a_pipe_gives_the_samples_of_the_file(subtype, kind):
    data = wav_bytes(np.random.default_rng(0).uniform(-0.5, 0.5, (500, 2)), 22050, subtype, kind)
    wanted, at = soundfile.read(io.BytesIO(data), dtype="float32")[0].mean(axis=1), data.index(b"data") + 4
    unknown_lengths = [data[:at] + size + data[at + 4 :] for size in (bytes(4), b"\xff" * 4)]
    for variant in [data + b"LIST\4\0\0\0INFO" * (kind != "RF64"), *unknown_lengths]:
        blocks, rates = zip(*read_pipe(Trickle(variant), 16000), strict=True)
        assert set(rates) == {22050} and np.array_equal(np.concatenate(blocks), wanted)


def test_a_pipe_that_cannot_be_read_is_told_why():
    silence = np.zeros(999)
    for data, message in [
        (b"", "before any audio"),
        (wav_bytes(silence, 8000, kind="FLAC"), "compressed"),
        (wav_bytes(silence, 8000, "IMA_ADPCM"), "ADPCM"),
        (wav_bytes(silence, 8000)[:30], "cut short"),
    ]:
        with pytest.raises(UserError, match=message):
            list(read_pipe(io.BytesIO(data), 16000))


def test_transcribe_prints_a_line_while_the_pipe_is_still_open(causal_checkpoint):
    def pcm(*parts):
        return (resample(np.concatenate(parts), 16000, 22050) * 32768).astype("<i2").tobytes()

    words = ["transcribe", "--checkpoint", causal_checkpoint, "--stream", "-", "--sample-rate=22050", "--head=ctc"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-m", "zipssl", *words], env=environment(), **pipes) as process:
        process.stdin.write(pcm(tones.speak("cab ƒa")[0], pause(2)))
        assert select.select([process.stdout], [], [], 240)[0] and process.stdout.readline().decode() == "cab ƒa\n"
        assert process.communicate(pcm(tones.speak("ba c")[0]))[0] == b"ba c\n" and process.returncode == 0


def test_transcribe_streams_a_file_as_json(causal_checkpoint, tmp_path, result_of, refusal_of, capsys):
    soundfile.write(tmp_path / "a.flac", tones.speak(SENTENCE)[0], 16000)
    flags = ["--checkpoint", causal_checkpoint, "--stream", tmp_path / "a.flac", "--head", "ctc"]
    transcribe.COMMAND.main([*flags, "--format", "json"])
    *partials, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert partials and not any(each["is_final"] for each in partials) and last["is_final"]
    (file,) = result_of(transcribe.COMMAND, *flags)["files"]
    assert (file["text"], file["words"]) == (SENTENCE, last["words"])
    assert "one source" in refusal_of(transcribe.COMMAND, *flags, tmp_path / "a.flac")
