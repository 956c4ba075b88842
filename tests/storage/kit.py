"""A small corpus, written by lhotse, webdataset and datasets themselves."""

import io

import numpy as np
import soundfile

from tests.manifests.corpora import run_prepare, write_audio
from zipssl.data.corpus import Corpus


def make_cuts(folder, count=8, rate=16000):
    from lhotse import CutSet, Recording, SupervisionSegment

    cuts = []
    for index in range(count):
        recording = Recording.from_file(write_audio(folder / f"u{index}.flac", 1 + index / 8, rate))
        fields = {"language": "de", "gender": "f", "custom": {"mood": index}}
        said = SupervisionSegment(
            f"s{index}", recording.id, 0, recording.duration, 0, f"wört {index}", speaker=f"p{index % 2}", **fields
        )
        cut = recording.to_cut()
        cut.supervisions, cut.custom = [said], {"origin": {"tape": index}}
        cuts.append(cut)
    return CutSet.from_cuts(cuts)


def write_shar(cuts, folder, form="flac", shard_size=3):
    folder.mkdir(parents=True)
    cuts.to_shar(folder, fields={"recording": form}, shard_size=shard_size)
    return folder


def write_webdataset(cuts, folder, suffix="tar"):
    import webdataset

    folder.mkdir(parents=True)
    with webdataset.ShardWriter(f"{folder}/shard-%03d.{suffix}", maxcount=3, verbose=0) as writer:
        for cut in cuts:
            said = cut.supervisions[0]
            about = {"speaker": said.speaker, "language": said.language, "start": 70.0, "end": 71.0}
            writer.write({"__key__": cut.id, "flac": bytes_of(cut), "txt": said.text, "json": about, "pyd": {"a"}})
    return folder


def write_parquet(cuts, folder, **options):
    """With options, pyarrow writes datasets' table, as older versions of datasets did."""
    import datasets
    import pyarrow.parquet

    rows = {
        "audio": [{"bytes": bytes_of(cut), "path": f"{cut.id}.flac"} for cut in cuts],
        "sentence": [cut.supervisions[0].text for cut in cuts],
        "speaker_id": [cut.supervisions[0].speaker for cut in cuts],
        "locale": ["de"] * len(cuts),
        "votes": list(range(len(cuts))),
    }
    table = datasets.Dataset.from_dict(rows).cast_column("audio", datasets.Audio(decode=False))
    folder.mkdir(parents=True)
    path = folder / "train-00000-of-00001.parquet"
    pyarrow.parquet.write_table(table.data.table, path, **options) if options else table.to_parquet(path, batch_size=5)
    return folder


def bytes_of(cut):
    with open(cut.recording.sources[0].source, "rb") as file:
        return file.read()


def decoded(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def train_corpus(out, *words):
    run_prepare(out, *words, "--dev-fraction", 0)
    return Corpus.of_split(out, "train")


def audio_by_id(corpus):
    return {corpus.cut_id(row): corpus.load_audio(row) for row in range(len(corpus))}


def assert_holds(corpus, cuts):
    """The samples that lhotse loads, as the mean of their channels, and the words."""
    heard = audio_by_id(corpus)
    assert heard.keys() == set(cuts.ids)
    for row in range(len(corpus)):
        cut = cuts[corpus.cut_id(row)]
        np.testing.assert_array_equal(heard[cut.id], cut.load_audio().mean(axis=0))
        said = sorted(cut.supervisions, key=lambda each: each.start)
        assert corpus.text(row) == (" ".join(each.text for each in said) or None)
