"""Any cut that lhotse can load gives lhotse's samples, and keeps its fields."""

import json
import shutil

import numpy as np
import pytest
import soxr
from lhotse import CutSet, MultiCut, Recording, SupervisionSegment, load_manifest

from tests.manifests.corpora import (
    cuts_of,
    entries,
    lhotse_cut,
    noise,
    recording,
    refusal,
    run_check,
    run_prepare,
    write_audio,
    write_lines,
)
from tests.storage.kit import assert_holds, audio_by_id, make_cuts, train_corpus
from zipssl.data.corpus import Corpus
from zipssl.errors import UserError


def noise_cut(folder, seconds=1.5, name="noise"):
    return Recording.from_file(write_audio(folder / f"{name}.wav", seconds)).to_cut()


def microphones(cut, folder):
    """Three channels in two files, of which the cut takes two."""
    pair = Recording.from_file(write_audio(folder / f"{cut.id}.wav", cut.duration, channels=2))
    single = cut.recording.sources[0].__class__("file", [2], cut.recording.sources[0].source)
    array = Recording(cut.id, [*pair.sources, single], 16000, cut.num_samples, cut.duration)
    said = SupervisionSegment(cut.id, cut.id, 0, cut.duration, [1, 2], "both of them")
    return MultiCut(cut.id, 0, cut.duration, [1, 2], [said], recording=array)


CHANGES = {
    "plain": lambda cut, _: cut,
    "padded": lambda cut, _: cut.pad(2.5, direction="both"),
    "mixed": lambda cut, folder: cut.mix(noise_cut(folder), 0.25, snr=10),
    "faster": lambda cut, _: cut.perturb_speed(1.1),
    "quieter part": lambda cut, _: cut.perturb_volume(0.3).truncate(offset=0.25, keep_excessive_supervisions=False),
    "telephone": lambda cut, _: cut.resample(8000).resample(16000),
    "room": lambda cut, folder: cut.reverb_rir(noise_cut(folder, 0.05, "room").recording),
    "array in a room": lambda cut, folder: cut.reverb_rir(
        Recording.from_file(write_audio(folder / "array.wav", 0.05, channels=2)), rir_channels=[0, 1]
    ),
    "nested": lambda cut, folder: cut.perturb_speed(0.9).pad(3).mix(noise_cut(folder), snr=5).append(cut.with_id("x")),
    "microphones": microphones,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cut_set_is_used_as_it_is(change, cuts, tmp_path):
    changed = CutSet.from_cuts(CHANGES[change](cut, tmp_path).with_id(f"c-{cut.id}") for cut in cuts)
    changed.to_file(source := tmp_path / "cuts.jsonl.gz")
    assert_holds(Corpus.open(source), changed)
    corpus = train_corpus(tmp_path / "out", source)
    assert_holds(corpus, changed)
    assert corpus.cut(0).is_rendered == (change != "plain")
    assert entries(tmp_path / "out") == json.loads(json.dumps([cut.to_dict() for cut in changed]))
    assert run_check("--cuts", corpus.cuts_path).result["faults"] == []

    assert_holds(train_corpus(tmp_path / "packed", source, "--pack"), changed)
    for packed in (
        CutSet.from_shar(in_dir=tmp_path / "packed/shar/train"),
        load_manifest(tmp_path / "packed/cuts_train.jsonl.gz"),
    ):
        for before, after in zip(changed, packed, strict=True):
            np.testing.assert_array_equal(after.load_audio(), before.load_audio())
            assert [each.custom for each in after.supervisions] == [each.custom for each in before.supervisions]


def test_a_lower_rate_is_not_undone_and_packs_to_the_same_samples(cuts, tmp_path):
    narrow = cuts.resample(8000)
    narrow.to_file(source := tmp_path / "cuts.jsonl")
    heard = audio_by_id(train_corpus(tmp_path / "out", source))
    packed = audio_by_id(train_corpus(tmp_path / "packed", source, "--pack"))
    for cut in narrow:
        np.testing.assert_allclose(heard[cut.id], soxr.resample(cut.load_audio()[0], 8000, 16000), atol=1e-6)
        np.testing.assert_array_equal(packed[cut.id], heard[cut.id])


def test_a_packed_mix_keeps_the_words_of_tracks_whose_supervisions_share_an_id(tmp_path):
    first, second = make_cuts(tmp_path / "audio", 2)
    second.supervisions[0].id = first.supervisions[0].id
    CutSet.from_cuts([first.append(second)]).to_file(source := tmp_path / "cuts.jsonl")
    assert train_corpus(tmp_path / "out", source, "--pack").text(0) == "wört 0 wört 1"


def test_a_copy_is_left_out_only_if_its_own_original_is_there(tmp_path):
    tape = noise_cut(tmp_path, 8, "tape")
    parts = [tape.truncate(offset=2 * index, duration=2).with_id(f"p{index}") for index in range(4)]
    copies = [parts[0].perturb_speed(1.1), parts[1].pad(3).with_id("pad1"), parts[2].pad(3).with_id("pad2")]
    CutSet.from_cuts([*copies, parts[3].perturb_speed(0.9), *parts[:2]]).to_file(source := tmp_path / "cuts.jsonl")
    assert audio_by_id(train_corpus(tmp_path / "out", source)).keys() == {"p0", "p1", "pad2", "p3_sp0.9"}
    assert len(train_corpus(tmp_path / "all", source, "--keep-copies")) == 6


def test_held_out_speech_in_any_track_leaves_train_but_shared_noise_stays(cuts, tmp_path):
    first, second, third, held_out = list(cuts)[:4]
    hum = noise_cut(tmp_path)
    train = [first.mix(hum, snr=9), second.mix(held_out, snr=9), third, held_out.perturb_speed(1.1)]
    CutSet.from_cuts(cut.with_id(f"t{n}") for n, cut in enumerate(train)).to_file(tmp_path / "a.jsonl")
    CutSet.from_cuts([held_out.mix(hum, snr=9)]).to_file(tmp_path / "b.jsonl")
    assert set(audio_by_id(train_corpus(tmp_path / "out", tmp_path / "a.jsonl", "--dev", tmp_path / "b.jsonl"))) == {
        "t0",
        "t2",
    }


def test_a_long_resampled_recording_is_cut_at_its_pauses(tmp_path):
    speech = np.concatenate([noise(2, 8000), np.zeros((16000, 1), np.float32), noise(2, 8000, seed=1)])
    tape = Recording.from_file(write_audio(tmp_path / "tape.wav", rate=8000, samples=speech)).resample(16000)
    CutSet.from_cuts([tape.to_cut()]).to_file(tmp_path / "cuts.jsonl")
    corpus = train_corpus(tmp_path / "out", tmp_path / "cuts.jsonl", "--max-cut-duration", 3)
    assert len(corpus) == 2
    assert_holds(corpus, load_manifest(corpus.cuts_path).to_eager())


def test_mixed_cuts_follow_their_corpus_when_it_moves(tmp_path):
    own = make_cuts(tmp_path / "corpus/audio", 2)
    mixed = CutSet.from_cuts(cut.mix(noise_cut(tmp_path / "corpus/noise"), snr=3) for cut in own)
    mixed.to_file(tmp_path / "corpus/cuts.jsonl")
    before = audio_by_id(train_corpus(tmp_path / "corpus/out", tmp_path / "corpus/cuts.jsonl", "--language", "nl"))
    shutil.move(tmp_path / "corpus", tmp_path / "moved")
    for corpus in (
        Corpus.of_split(tmp_path / "moved/out", "train"),
        train_corpus(tmp_path / "out", tmp_path / "moved/cuts.jsonl"),
    ):
        np.testing.assert_equal(audio_by_id(corpus), before)
        assert str(tmp_path / "corpus") not in str(list(corpus.entries()))
    (tmp_path / "moved/noise/noise.wav").unlink()
    assert run_check("--cuts", tmp_path / "moved/cuts.jsonl").result["counts"] == {"missing audio": 2}


def hiding(place, source, audio):
    """A cut that lhotse would load, with `source` somewhere deep inside."""
    hidden = recording(audio) | {"sources": [source | {"channels": [0]}]}
    inner, plain = lhotse_cut("in", audio, recording=hidden), lhotse_cut("a", audio)
    room = {"name": "ReverbWithImpulseResponse", "kwargs": {"rir": hidden if place == "room" else inner}}

    def mix(*parts, **more):
        return {"id": "m", "type": "MixedCut", "tracks": [{"cut": each, "type": each["type"]} for each in parts]} | more

    return {
        "track of a track": mix(plain, mix(plain, inner)),
        "room": lhotse_cut("a", audio, recording=recording(audio, transforms=[room])),
        "room of a mix": mix(plain, transforms=[room]),
        "reference": mix(plain, snr_reference={"cut": inner, "type": "MonoCut"}),
        "custom": plain | {"custom": {"target": hidden}},
    }[place]


@pytest.mark.parametrize("kind", ["command", "url"])
@pytest.mark.parametrize("place", ["track of a track", "room", "room of a mix", "reference", "custom"])
def test_no_command_runs_wherever_it_is_nested(place, kind, tmp_path):
    audio = write_audio(tmp_path / "a.wav")
    command = f"{'pipe:' * (kind == 'url')}echo x >> {tmp_path}/ran; cat {audio}"
    source = write_lines(tmp_path / "cuts.jsonl", [hiding(place, {"type": kind, "source": command}, audio)])
    source.write_text(source.read_text().replace('"command"', '"\\u0063ommand"').replace("pipe:", "pipe\\u003a"))
    assert "--allow-commands" in refusal(tmp_path / "out", source)
    with pytest.raises(UserError, match="--allow-commands"):
        Corpus.open(source)
    assert not (tmp_path / "ran").exists()
    assert train_corpus(tmp_path / "out", source, "--allow-commands").load_audio(0).any()
    assert (tmp_path / "ran").read_text() == "x\n"


def test_lhotse_is_never_given_a_path(tmp_path, monkeypatch):
    """It would put the name of a SPHERE file into a shell command."""
    monkeypatch.chdir(tmp_path)
    audio = write_audio(tmp_path / "a;touch ran;.sph", format="NIST")
    louder = recording(audio, transforms=[{"name": "Volume", "kwargs": {"factor": 2.0}}])
    corpus = Corpus.open(write_lines(tmp_path / "cuts.jsonl", [lhotse_cut("a", audio, recording=louder)]))
    assert np.abs(corpus.load_audio(0)).max() == pytest.approx(0.6, abs=0.01) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "cause"), [("Own", "not one of lhotse's own"), ("Speed", "lhotse cannot load cut a")])
def test_a_transform_that_cannot_be_applied_is_named(name, cause, tmp_path):
    broken = recording(write_audio(tmp_path / "a.wav"), transforms=[{"name": name, "kwargs": {}}])
    assert cause in refusal(
        tmp_path / "out", write_lines(tmp_path / "cuts.jsonl", [lhotse_cut("a", "a", recording=broken)])
    )


def test_recordings_keep_their_supervisions_fields_and_a_prepared_split_is_kept(cuts, tmp_path):
    recordings, supervisions, _ = cuts.decompose()
    recordings.to_file(tmp_path / "recordings.jsonl")
    for each in (supervisions := [each.to_dict() | {"custom": {"split": "train"}} for each in supervisions]):
        assert each["gender"] == "f"
    write_lines(tmp_path / "supervisions.jsonl", supervisions)
    run_prepare(tmp_path / "out", tmp_path / "recordings.jsonl")
    assert sorted((each["supervisions"][0] for each in entries(tmp_path / "out")), key=str) == supervisions
    run_prepare(tmp_path / "again", tmp_path / "out", "--seed", 5, "--dev-fraction", 0)
    assert cuts_of(tmp_path / "again", ["dev"]) == cuts_of(tmp_path / "out", ["dev"]) != {}
