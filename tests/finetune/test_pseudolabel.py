import subprocess
import sys

import lhotse
import numpy as np
import pytest

from finetune import decode
from finetune.pseudolabel import COMMAND
from finetune.pseudolabelling import shards
from finetune.pseudolabelling.filters import judge
from finetune.pseudolabelling.settings import FilterSettings
from finetune.pseudolabelling.teacher import CheckpointTeacher
from manifests import prepare
from tests.finetune import icefall, tones
from tests.support import call, environment, refusal, succeeding
from zipssl.audio.io import read_audio
from zipssl.data.corpus import Corpus
from zipssl.tools import lm

KEEP_ALL = ["--keep-share", 1, "--max-rate-ratio", 10]


@pytest.fixture
def manifests(tmp_path, texts):
    train = [(text, text if index < 4 else None) for index, text in enumerate(texts)]
    return tones.write_manifests(tmp_path / "real", train=train, dev=[("ab", "ab")], test_b=[("ba", "ba")])


@pytest.fixture
def label(checkpoint, manifests, tmp_path, result_of, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_S", 4.0)
    flags = ["--teacher", checkpoint, "--head", "ctc", "--manifest-dir", manifests, "--out", tmp_path / "out"]
    return lambda *more, run=result_of: run(COMMAND, *flags, *KEEP_ALL, *more)


def labelled(folder):
    cuts = lhotse.CutSet.from_file(folder / "cuts_train.jsonl.gz")
    return {cut.id: cut.supervisions[0].text for cut in cuts}


def test_only_untranscribed_cuts_are_labelled_and_they_never_become_references(
    label, checkpoint, texts, tmp_path, result_of, refusal_of
):
    result, out = label(), tmp_path / "out"
    assert labelled(out) == {f"train{index:02}": text for index, text in enumerate(texts) if index >= 4}
    assert result["kept"]["cuts"] == 16 and not result["collapsed"] and "kept 16 cuts" in COMMAND.describe(result)
    cuts = lhotse.CutSet.from_file(out / "cuts_train.jsonl.gz").to_eager()
    lhotse.validate(cuts, read_data=True)
    assert {cut.supervisions[0].model_labelled for cut in cuts} == {str(checkpoint)}
    flags = ["--checkpoint", checkpoint, "--out", tmp_path]
    assert list(result_of(decode.COMMAND, *flags, "--manifest-dir", out)["sets"]) == ["dev", "test_b"]
    assert "a model's own do not count" in refusal_of(decode.COMMAND, *flags, "--cuts", out / "cuts_train.jsonl.gz")
    succeeding(prepare.COMMAND.main, out / "cuts_train.jsonl.gz", "--manifest-dir", tmp_path / "again")
    assert "to score against" in refusal_of(decode.COMMAND, *flags, "--manifest-dir", tmp_path / "again")


def test_a_language_model_is_judged_by_the_real_transcripts_and_not_by_a_weak_teacher(label, manifests, tmp_path):
    weak = tones.save(tones.untrained(), tmp_path / "weak.pt")
    (tmp_path / "other.txt").write_text("aaaaaa")
    for name, source in {"fits": manifests, "other": tmp_path / "other.txt"}.items():
        succeeding(lm.COMMAND.main, source, "--out", tmp_path / name)
    flags = ["--teacher", weak, "--decoding-method", "beam_search", "--lm-scale", 3, "--lm"]
    message = label(*flags, tmp_path / "other", run=lambda command, *words: refusal(command.main, *words))
    assert "does not know 100% of the text" in message
    assert label(*flags, tmp_path / "fits")["shards_transcribed"]


@pytest.mark.parametrize("flags", [[], ["--pack", 1]])
def test_joined_and_padded_cuts_are_labelled_where_they_are(label, tmp_path, flags):
    clips = {f"part{index}": (tones.speak(text)[0], None) for index, text in enumerate(["ab", "cab", "ba c", "ƒa"])}
    one, two, three, four = lhotse.CutSet.from_file(tones.write_cuts(tmp_path / "parts.jsonl", clips))
    cuts = [one.append(two).with_id("joined"), three.pad(1.5, direction="left").with_id("padded"), four]
    lhotse.CutSet.from_cuts(cuts).to_file(source := tmp_path / "source.jsonl")
    succeeding(prepare.COMMAND.main, source, "--dev-fraction", 0, "--manifest-dir", tmp_path / "mixed", *flags)
    label("--manifest-dir", tmp_path / "mixed")
    before, after = (Corpus.of_split(tmp_path / name, "train") for name in ("mixed", "out"))
    found = [after.cut(row) for row in range(len(after))]
    assert {cut.id: cut.text for cut in found} == {"joined": "ab cab", "padded": "ba c", "part3": "ƒa"}
    assert all(cut.model_labelled for cut in found)
    assert all(np.array_equal(before.load_audio(row), after.load_audio(row)) for row in range(3))


def test_a_repeat_does_only_what_is_missing_and_other_settings_are_refused(
    label, manifests, tmp_path, monkeypatch, refusal_of
):
    out, transcribe, calls = tmp_path / "out", CheckpointTeacher.transcribe, iter([True, True, False])

    def stopping(self, clips):
        if not next(calls, True):
            raise KeyboardInterrupt
        return transcribe(self, clips)

    monkeypatch.setattr(CheckpointTeacher, "transcribe", stopping)
    (manifests / "train07.wav").rename(tmp_path / "away.wav")
    assert label(run=lambda command, *words: call(command.main, *words)).status == 130
    assert not (out / "cuts_train.jsonl.gz").exists()
    result = label()
    assert result["shards_transcribed"] == len(list(out.glob("shards/*.jsonl"))) - 2 > 1
    assert result["dropped"]["unreadable"]["cuts"] == 1
    (tmp_path / "away.wav").rename(manifests / "train07.wav")
    assert label()["shards_transcribed"] == 1 and len(whole := labelled(out)) == 16
    (out / "shards/0000.jsonl").write_text('{"id": "tr')
    written = (out / "cuts_train.jsonl.gz").stat().st_mtime_ns
    assert label()["shards_transcribed"] == 1 and (out / "cuts_train.jsonl.gz").stat().st_mtime_ns == written
    assert label("--keep-share", 0.5)["shards_transcribed"] == 0 and len(labelled(out).items() & whole.items()) == 8
    assert "differ now: blank_penalty" in label("--blank-penalty", 1, run=refusal_of)
    assert "differ now: cuts" in label("--max-hours", 0.001, run=refusal_of)
    assert "did not write" in label("--out", manifests, run=refusal_of)


def test_a_shard_that_another_process_holds_is_left_to_it_and_taken_over_if_it_dies(label, tmp_path, monkeypatch):
    (folder := tmp_path / "out/shards").mkdir(parents=True)
    code = "import sys, pathlib; from zipssl.data.claims import claim\n"
    code += "with claim(pathlib.Path(sys.argv[1]), 0, True): print(flush=True); input()"
    pipes, write, order = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, shards.Shards._write, []
    with subprocess.Popen([sys.executable, "-c", code, folder], env=environment(), **pipes) as holder:
        holder.stdout.readline()

        def recording(self, shard, ahead_samples):
            order.append(shard)
            write(self, shard, ahead_samples)
            holder.kill()

        monkeypatch.setattr(shards.Shards, "_write", recording)
        assert label()["kept"]["cuts"] == 16
    assert order == [*range(1, len(order)), 0]


def test_a_teacher_that_writes_blanks_is_reported_as_collapsed(label, tmp_path):
    result = label("--blank-penalty", -50)
    assert result["collapsed"] and result["dropped"]["empty"]["cuts"] == 16 and result["kept"]["cuts"] == 0
    assert not (tmp_path / "out/cuts_train.jsonl.gz").exists()


def test_a_checkpoint_of_icefall_teaches_from_the_hub(vectors, tmp_path, result_of, monkeypatch):
    hub_mock = pytest.importorskip("tests.finetune.hub_mock")
    icefall.write_repo(repo := tmp_path / "repo", arrays := vectors("icefall_asr"))
    tones.write_cuts(tmp_path / "cuts_train.jsonl.gz", {"one": (arrays["wav"].numpy(), None)})
    flags = ["--manifest-dir", tmp_path, "--out", tmp_path / "out", "--max-repetition", 1]
    with hub_mock.serving(tmp_path / "cache", monkeypatch) as server:
        server.repos["k2/asr"] = {"main": repo}
        result = result_of(COMMAND, "--teacher", "hf://k2/asr/exp/pretrained.pt", *flags)
    assert labelled(tmp_path / "out") == {"one": icefall.text_of(arrays["greedy"])}
    assert result["teacher"] == "hf://k2/asr/exp/pretrained.pt"


@pytest.mark.parametrize("transcripts", [[], ["some real text"]])
def test_each_filter_drops_its_own_kind(transcripts):
    usual = [(f"The café's {'ab cd ef gh'[: 2 + index % 9]} opens early.", 0.9, "") for index in range(60)]
    faulty = [
        (None, 0.0, "unreadable"),
        (" ... [Music]", 0.9, "empty"),
        ("thank you, " * 8, 0.99, "repetition"),
        ("สวัสดีครับ" * 8, 0.99, "repetition"),
        ("It opens early at 7", 0.9, "script"),
        ("It opens early to 你", 0.9, "script"),
        ("You", 0.9, "speaking_rate"),
        ("Sphinx of black quartz, judge my vow, while five boxing wizards jump quickly", 0.9, "speaking_rate"),
        ("It opens early today", 0.2, "confidence"),
    ]
    labels = [shards.Label("", text, confidence) for text, confidence, _ in usual + faulty]
    reasons = judge(labels, np.full(len(labels), 2.0), transcripts, FilterSettings(keep_share=1, min_confidence=0.3))
    assert reasons.tolist() == [reason for _, _, reason in usual + faulty]


def test_the_share_is_kept_at_every_length():
    confidences = np.linspace(0.2, 0.9, 200)
    labels = [shards.Label("", "some words", confidence) for confidence in confidences]
    is_kept = judge(labels, np.linspace(1, 1.5, 200), [], FilterSettings(keep_share=0.5)) == ""
    assert is_kept.tolist() == ([False] * 25 + [True] * 25) * 4


@pytest.mark.parametrize("teacher", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_a_hugging_face_recogniser_labels_real_speech(shared, tmp_path, result_of, refusal_of, capsys, teacher):
    huggingface_hub, transformers = map(pytest.importorskip, ["huggingface_hub", "transformers"])
    try:
        huggingface_hub.hf_hub_download(teacher, "model.safetensors")
    except OSError:
        pytest.skip("the hub cannot be reached")
    chapter = min((shared / "speech/librispeech/dev").rglob("*.trans.txt"))
    said = dict(line.split(" ", 1) for line in chapter.read_text().splitlines())
    names = sorted(said, key=lambda name: len(said[name]))[:2]
    clips = {name: (read_audio(chapter.with_name(f"{name}.opus")), None) for name in names}
    tones.write_cuts(tmp_path / "cuts_train.jsonl.gz", clips | {"click": (np.zeros(100), None)})
    flags = ["--teacher", teacher, "--manifest-dir", tmp_path, "--out", tmp_path / "out", *KEEP_ALL]
    result, heard = result_of(COMMAND, *flags), labelled(tmp_path / "out")
    reference = transformers.pipeline("automatic-speech-recognition", teacher)
    options = {"generate_kwargs": {"num_beams": 1, "language": "en"}} if "whisper" in teacher else {}
    assert heard == {name: reference(audio, **options)["text"].strip() for name, (audio, _) in clips.items()}
    assert 0.8 < result["mean_confidence"] < 1
    assert result["dropped"]["empty"]["cuts"] == 1
    assert "has its own search" in refusal_of(COMMAND, *flags, "--beam-size", 2)
    if "whisper" in teacher:
        assert "the language is en" in capsys.readouterr().err
        assert "does not know the language" in refusal_of(COMMAND, *flags, "--language", "xx")
