"""Over generated corpora, the ledger agrees with the files that were written, before and after."""

import random
from collections import Counter

import pytest

from manifests import prepare
from tests.manifests.corpora import lhotse_cut, run_check, run_prepare, splits_of, write_corpus
from tests.support import call

FORMS = ["sidecars", "parallel folder", "list", "table", "JSON", "Kaldi", "fairseq", "cuts"]


def part_files(form, texts, lost):
    """The text files of one part of a corpus. `lost` holds transcripts whose audio does not exist."""
    said = {clip: text for clip, text in texts.items() if text}
    every = (texts | lost).items()
    return {
        "sidecars": {f"wav/{clip}.txt": text for clip, text in (said | lost).items()},
        "parallel folder": {f"txt/{clip}.txt": text for clip, text in (said | lost).items()},
        "list": {"transcripts.txt": [f"{clip} {text}" for clip, text in (said | lost).items()]},
        "table": {"list.csv": ["path,text", *(f"wav/{clip}.wav,{text}" for clip, text in (said | lost).items())]},
        "JSON": {"list.jsonl": [{"audio_filepath": f"wav/{clip}.wav", "text": text} for clip, text in every]},
        "Kaldi": {
            "wav.scp": [f"{clip} wav/{clip}.wav" for clip in texts],
            "text": [f"{clip} {text}" for clip, text in (said | lost).items()],
        },
        "fairseq": {
            "list.tsv": ["wav", *(f"{clip}.wav\t1600" for clip, _ in every)],
            "list.wrd": [text for _, text in every],
        },
        "cuts": {"cuts.jsonl": [lhotse_cut(clip, f"wav/{clip}.wav", 0.1, text) for clip, text in every]},
    }[form]


@pytest.mark.parametrize("seed", range(24))
def test_every_clip_and_transcript_is_in_one_split_or_left_out(seed, tmp_path):
    rng, files, truth, num_transcripts = random.Random(seed), {}, {}, 0
    for number, part in enumerate(["train", *rng.sample(["dev", "test", "test_far", "extra"], rng.randint(0, 4))]):
        clips = [f"clip{number}x{n}" for n in range(rng.randint(2, 5))]
        texts = {clip: f"words of {clip}" * (clip == clips[0] or rng.random() < 0.7) for clip in clips}
        lost = {f"lost{number}x{n}": "words of no clip" for n in range(rng.randint(0, 2))}
        own = {f"wav/{clip}.wav": 0.1 for clip in clips} | part_files(rng.choice(FORMS), texts, lost)
        if rng.random() < 0.4:
            own[f"wav/{texts.popitem()[0]}.wav"] = "damaged"
        if rng.random() < 0.4:
            own[f"wav/stray{number}.wav"] = 0.1
            truth[f"stray{number}"] = part, None
        num_transcripts += sum(str(content).count("words of") for content in own.values())
        files |= {f"{part}/{name}": content for name, content in own.items()}
        truth |= {clip: (part, text or None) for clip, text in texts.items()}

    out = tmp_path / "out"
    ledger = run_prepare(out, write_corpus(tmp_path / "corpus", files), "--max-bad-fraction", 1).result["ledger"]
    written, left_out = splits_of(out), (out / "left-out.txt").read_text().splitlines()
    placed = Counter(clip for texts in written.values() for clip in texts)
    assert set(placed.values()) == {1} and placed.keys() >= {clip for clip in truth if "stray" not in clip}
    for split, texts in written.items():
        for clip, text in texts.items():
            part, said = truth[clip]
            assert text == said and (split == part or (part in ("train", "extra") and split in ("train", "dev")))

    missing = {name for name in files if name.endswith(".wav") and name.split("/")[-1][:-4] not in placed}
    listed = {line.split("\t")[1] for line in left_out if line.startswith("audio file")}
    assert {str(tmp_path / "corpus" / name) for name in missing} == {path for path in listed if "/lost" not in path}
    totals = {"audio_files": len(placed) + len(listed), "transcripts": num_transcripts}
    for item, counts in ((item, ledger[item]) for item in totals):
        kept = Counter(s[:5].rstrip("_") for s in written for t in written[s].values() if t or item == "audio_files")
        assert [counts[split] for split in ("train", "dev", "test")] == [kept["train"], kept["dev"], kept["test"]]
        assert counts["found"] == totals[item] == kept.total() + sum(counts["left_out"].values())
    assert set(run_check("--manifest-dir", out, "--read-audio", 0).result["counts"]) <= {"no cuts"}


def test_the_summary_gives_the_counts_and_names_the_unread_files(tmp_path):
    files = {"a.wav": 1, "b.wav": 1, "test/c.wav": 1, "transcripts.txt": "a yes\nb no\nc so\nd lost", "ages.txt": "7"}
    root = write_corpus(tmp_path / "corpus", files)
    summary = call(prepare.COMMAND.main, root, "--manifest-dir", tmp_path / "out").output
    assert "3 audio files: 1 in train, 1 in dev, 1 in test, 0 left out\n" in summary
    assert "4 transcripts: 1 in train, 1 in dev, 1 in test, 1 left out\n  1: it matches no audio\n" in summary
    assert f"1 text file not read: {root / 'ages.txt'}\n" in summary
