"""Audio is read whole or refused, whatever its header says. The reference is each recording, decoded on its own."""

import functools
import io
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

from zipssl.audio import decoder
from zipssl.audio.io import convert_to_flac, is_portable, probe_audio, read_audio
from zipssl.errors import AudioError

RATE = 16000
FORMATS = {
    "mp3": {"format": "MP3", "bitrate_mode": "VARIABLE", "compression_level": 0.3},
    "vorbis": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    **{name.lower(): {"format": name} for name in ("FLAC", "WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST")},
}
ID3V1, ID3V2 = b"TAG" + b"\xff" * 125, b"ID3\3\0\0\0\0\x10\0" + b"\xff\xf3\x88\xc4" * 512


@functools.cache
def encoded(kind, seconds=1.5, seed=0, rate=RATE, channels=1, **options):
    """Loud and then quiet, so that the first frames are the largest."""
    samples = np.random.default_rng(seed).normal(0, 0.1, (int(seconds * rate), channels))
    samples[rate // 4 :] *= 0.003
    soundfile.write(buffer := io.BytesIO(), samples, rate, **{**FORMATS[kind], **options})
    return buffer.getvalue()


def decoded(*recordings):
    return np.concatenate([soundfile.read(io.BytesIO(each), dtype="float32")[0] for each in recordings])


def without_xing_frame(data):
    return data[data.index(data[:2], 150) :]


def patched(data, place, value):
    return data[:place] + value + data[place + len(value) :]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "audio").write_bytes(data)
        return tmp_path / "audio"

    return save


def assert_whole(path, wanted, spans_s=((0.25, 0.5), (1.25, 0.25))):
    assert probe_audio(path).num_samples == len(wanted)
    np.testing.assert_allclose(read_audio(path), wanted, atol=1e-6)
    for start_s, duration_s in [*spans_s, (len(wanted) / RATE - 0.5, 0.5)]:
        start = round(start_s * RATE)
        span = wanted[start : start + round(duration_s * RATE)]
        np.testing.assert_allclose(read_audio(path, start_s, duration_s), span, atol=0.1 * span.std())
    np.testing.assert_allclose(read_audio(path, 1.0), wanted[RATE:], atol=0.1 * wanted[RATE:].std())


def assert_refused(path, message):
    for read in (probe_audio, read_audio):
        with pytest.raises(AudioError, match=message):
            read(path)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_sound_file_is_used_as_it_is_and_its_cuts_are_read_without_a_scan(saved, kind, monkeypatch):
    path = saved(data := encoded(kind))
    assert_whole(path, decoded(data))
    assert is_portable(path) == (kind != "nist")
    if kind not in ("nist", "w64"):
        monkeypatch.setattr(decoder, "find_parts", lambda *_: pytest.fail("the file was scanned"))
    assert len(read_audio(path, 0, 1.5)) == 1.5 * RATE


@pytest.mark.parametrize("kind", FORMATS)
def test_joined_files_are_read_to_the_end_and_copied_whole(saved, tmp_path, kind):
    recordings = [encoded(kind, seconds, seed) for seed, seconds in enumerate((1.5, 0.75, 1.5))]
    path, wanted = saved(b"".join(recordings)), decoded(*recordings)
    assert_whole(path, wanted, [(0.25, 0.5), (1.25, 1.5)])
    assert not is_portable(path)
    convert_to_flac(path, tmp_path / "copy.flac")
    np.testing.assert_allclose(soundfile.read(tmp_path / "copy.flac")[0], wanted, atol=1e-4)
    with pytest.raises(AudioError, match=r"lasts 3\.75 s, so nothing is at 4\.00 s"):
        read_audio(path, 4.0, 1.0)


@pytest.mark.parametrize("kind", ["mp3", "vorbis", "flac", "wav"])
def test_a_file_joined_to_itself_is_twice_as_long_and_unlike_files_are_refused(saved, kind):
    data = encoded(kind)
    assert_whole(saved(data + data), decoded(data, data))
    assert_refused(saved(data + encoded(kind, rate=8000)), "differ in their rate")
    assert_refused(saved(data + encoded(kind, channels=2)), "number of channels")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.7, 0.95])
def test_a_file_that_lost_its_end_is_refused_alone_or_joined(saved, kind, share):
    data = encoded(kind, 6)
    for before in (b"", encoded(kind)):
        assert_refused(saved(before + data[: int(share * len(data))]), "cut short|damaged")


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 1), (22050, 2), (44100, 1), (48000, 2)])
def test_a_variable_rate_mp3_without_a_header_is_counted(saved, rate, channels):
    data = encoded("mp3", 3, rate=rate, channels=channels)
    num_frames = int.from_bytes(data[data.index(b"Xing") + 8 :][:4])
    path = saved(ID3V2 + without_xing_frame(data) + ID3V1)
    assert soundfile.info(path).duration < 2.7
    assert probe_audio(path) == (rate, num_frames * (1152 if rate > 24000 else 576), channels)


def test_an_mp3_without_a_header_has_the_samples_that_were_encoded(saved):
    path = saved(without_xing_frame(data := encoded("mp3", 4)))
    whole, wanted, delay = read_audio(path), decoded(data), 576 + 529  # of the encoder and the decoder
    np.testing.assert_allclose(whole[delay : delay + len(wanted)], wanted, atol=1e-6)
    assert_whole(path, whole)
    assert not is_portable(path)


def test_a_constant_rate_mp3_without_a_header_needs_no_copy(saved):
    path = saved(ID3V2 + without_xing_frame(encoded("mp3", bitrate_mode="CONSTANT")) + ID3V1)
    assert is_portable(path) and probe_audio(path).duration_s == pytest.approx(1.55, abs=0.05)


def test_mp3s_are_joined_with_their_tags_and_with_or_without_headers(saved):
    first, second = encoded("mp3"), encoded("mp3", 2, seed=1)
    assert_whole(saved(ID3V2 + first + ID3V1 + ID3V2 + second + ID3V1), decoded(first, second))
    for data in (first + without_xing_frame(second), without_xing_frame(first) + ID3V1 + ID3V2 + second):
        assert probe_audio(saved(data)).duration_s == pytest.approx(3.62, abs=0.12)
    for declared_frames in (0, 10):
        wrong = patched(second, second.index(b"Xing") + 8, declared_frames.to_bytes(4))
        assert probe_audio(saved(wrong)).duration_s == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_read_to_its_end(saved, size):
    data, field = encoded("wav"), size.to_bytes(4, "little")
    piped = patched(patched(data, 4, field), 40, field)
    assert_whole(saved(piped), decoded(data))
    np.testing.assert_array_equal(read_audio(saved(piped + piped)), decoded(data, data))


def test_a_wav_may_end_in_tags_but_not_in_more_than_it_declares(saved):
    data = encoded("wav")
    notes = b"LIST" + (5001).to_bytes(4, "little") + b"x" * 5001
    for tail in (notes, notes + b"\0" + notes, ID3V2, ID3V1, bytes(9000)):
        assert_whole(path := saved(data + tail), decoded(data))
        assert is_portable(path)
    assert_refused(saved(patched(data, 40, (8000).to_bytes(4, "little"))), "goes on for 40,000 bytes.*ignore-length")
    assert_refused(saved(patched(encoded("rf64"), 20, bytes(24))), "declares no audio")


@pytest.mark.parametrize("declared", [0, 1, 4096, 10_000])
def test_a_flac_file_that_declares_too_little_is_read_to_its_end(saved, declared):
    data = encoded("flac")
    assert_whole(saved(patched(data, 22, declared.to_bytes(4))), decoded(data), [(1.25, 0.25)])


def test_a_flac_file_may_have_tags_but_not_less_than_it_declares(saved):
    data = encoded("flac")
    assert_whole(saved(ID3V2 + data + ID3V1), decoded(data))
    assert_refused(saved(patched(data, 22, (10 * RATE).to_bytes(4))), r"cut short.*before 10\.00 s")


@pytest.mark.parametrize("kind", ["mp3", "vorbis", "opus"])
def test_a_file_with_a_hole_is_refused(saved, kind):
    data = encoded(kind, 8)
    middle = 2 * len(data) // 3
    assert_refused(saved(data[:middle] + data[middle + len(data) // 10 :]), "cut short|damaged")


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
@pytest.mark.parametrize("name", ["a.m4a", "a.mka"])
def test_a_file_that_only_ffmpeg_reads_is_refused_if_it_lost_its_end(saved, tmp_path, name):
    command = ["ffmpeg", "-v", "error", "-i", saved(encoded("wav", 6)), "-c:a", "aac", "-movflags", "+faststart"]
    subprocess.run([*command, tmp_path / name], check=True)
    assert probe_audio(tmp_path / name).duration_s == pytest.approx(6, abs=0.1)
    data = (tmp_path / name).read_bytes()
    assert_refused(saved(data[: len(data) // 2]), "not readable audio")
