"""Mixes of corpora: their shares, their order, and the flags that ask for them."""

import gzip
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_datasets import finetuning, pretraining
from tests.data.test_sampler import Lengths, durations, seeded
from tests.train.kit import label, make_corpus
from zipssl.data import sorting
from zipssl.data.corpora import Corpora
from zipssl.data.corpus import Corpus
from zipssl.data.grouping import group_in_memory, group_on_disk
from zipssl.data.mix_sampler import MixSampler
from zipssl.data.sampler import Sampler, SamplerState
from zipssl.errors import UserError

mixes = st.lists(st.tuples(durations, st.floats(0.01, 1)), min_size=2, max_size=5)


def sampler_of(mix, batch_s, **length):
    total = sum(weight for _, weight in mix)
    parts = [(Lengths(seconds), weight / total) for seconds, weight in mix]
    return MixSampler(parts, sum(sum(seconds) for seconds, _ in mix), 7, batch_s, **length), parts


@seeded
@given(mixes, st.floats(0.5, 500))
def test_each_part_keeps_its_own_order_and_stays_at_its_share(mix, batch_s):
    sampler, parts = sampler_of(mix, batch_s, num_updates=20)
    drawn, samples = [[] for _ in parts], np.zeros(len(parts))
    shares, longest = np.array([(share, items.samples.max()) for items, share in parts]).T
    for update in sampler.updates(SamplerState()):
        for (epoch, number), length in zip(update.sampled.pairs(), update.sampled.lengths, strict=True):
            drawn[number % len(parts)].append((epoch, number // len(parts)))
            samples[number % len(parts)] += length
        assert np.all(abs(samples - shares * samples.sum()) <= (longest + shares * longest.sum()) / 2)
    for (items, _), pairs in zip(parts, drawn, strict=True):
        alone = Sampler(items, 7, 1e3, num_epochs=1 + len(pairs) // items.count(0)).updates(SamplerState())
        assert pairs == [pair for update in alone for pair in update.sampled.pairs()][: len(pairs)]


@seeded
@given(mixes, st.floats(0.5, 500), st.integers(0, 8))
def test_a_position_is_all_that_a_resume_of_a_mix_needs(mix, batch_s, stop):
    whole = list(sampler_of(mix, batch_s, num_updates=10)[0].updates(SamplerState()))
    rest = list(sampler_of(mix, batch_s, num_updates=10)[0].updates(whole[stop].after))
    assert [(u.sampled.pairs(), u.after) for u in rest] == [(u.sampled.pairs(), u.after) for u in whole[stop + 1 :]]


def test_an_epoch_of_a_mix_is_as_long_as_its_parts_together():
    updates = list(sampler_of([([2] * 100, 1), ([5] * 20, 3)], 16, num_epochs=3)[0].updates(SamplerState()))
    assert updates[-2].after.audio_s < 3 * 300 <= updates[-1].after.audio_s


@seeded
@given(st.integers(1, 400), st.integers(1, 30), st.sampled_from([0, 0.4]), st.integers(3, 500), st.booleans())
def test_grouping_on_disk_equals_grouping_in_memory(tmp_path_factory, count, speakers, break_prob, block, is_range):
    rng = np.random.default_rng(count)
    hashes = rng.integers(2**64, size=speakers, dtype=np.uint64)
    corpus = SimpleNamespace(num_samples=np.sort(rng.integers(800, 32000, 900)), speakers=rng.choice(hashes, 900))
    clips = range(5, 5 + count) if is_range else np.sort(rng.choice(900, count, replace=False))
    expected = group_in_memory(corpus, clips, np.random.default_rng(1), break_prob, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "BLOCK_ROWS", block)
        found = group_on_disk(corpus, clips, np.random.default_rng(1), break_prob, tmp_path_factory.getbasetemp())
    assert all(np.array_equal(getattr(found, name), array) for name, array in vars(expected).items())


def set_languages(manifests, language_of):
    for split in ("train", "dev"):
        path = manifests / f"cuts_{split}.jsonl.gz"
        cuts = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        for index, cut in enumerate(cuts):
            cut["supervisions"][0]["language"] = language_of(index)
        path.write_bytes(gzip.compress("".join(json.dumps(cut) + "\n" for cut in cuts).encode()))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`main` is in de and en, `calls` in en, and `radio` names no language and has no dev set."""
    root = tmp_path_factory.mktemp("mix")
    for seed, (name, count) in enumerate({"main": 24, "calls": 6, "radio": 10}.items()):
        make_corpus(root / name, count, seed=seed + 1)
    set_languages(root / "main/manifests", lambda index: "DE" if index % 4 == 0 else "en")
    set_languages(root / "calls/manifests", lambda _: "en")
    (root / "radio/manifests/cuts_dev.jsonl.gz").unlink()
    return root


def mixed(build, root, flags=""):
    others = " ".join(f"--corpus {name}={root / name / 'manifests'}" for name in ("radio", "calls"))
    return build(root / "main/manifests", f"{others} {flags}")


def seconds_of(root, name, language=None):
    corpus = Corpus.of_split(root / name / "manifests", "train")
    rows = [row for row in range(len(corpus)) if language in (None, corpus.cut(row).language)]
    return corpus.num_samples[rows].sum() / 16000


def shares_drawn(task):
    train, samples = task.datasets["train"], Counter()
    for update in train.sampler(0, 40, num_updates=50).updates(SamplerState()):
        for number, length in zip(update.sampled.items, update.sampled.lengths, strict=True):
            samples[train.parts[number % len(train.parts)].portion.name] += length
    return {name: count / samples.total() for name, count in samples.items()}


def normalised(weights):
    return pytest.approx({name: weight / sum(weights.values()) for name, weight in weights.items()}, abs=0.002)


@pytest.mark.parametrize("build", [pretraining, finetuning])
def test_the_shares_drawn_are_those_asked(root, build):
    seconds = {name: seconds_of(root, name) for name in ("main", "calls", "radio")}
    assert shares_drawn(mixed(build, root)) == normalised(seconds)
    roots = {name: value**0.5 for name, value in seconds.items()}
    assert shares_drawn(mixed(build, root, "--mix-temperature 2")) == normalised(roots)
    weights = "--corpus-weight main=1 --corpus-weight calls=3 --corpus-weight radio=0"
    assert shares_drawn(mixed(build, root, weights)) == normalised({"main": 1, "calls": 3})


@pytest.mark.parametrize("build", [pretraining, finetuning])
def test_languages_are_balanced_within_and_across_corpora(root, build):
    task = mixed(build, root, "--mix-by language --mix-temperature 3")
    english = {"main/en": seconds_of(root, "main", "en"), "calls/en": seconds_of(root, "calls")}
    expected = {name: value * sum(english.values()) ** (1 / 3 - 1) for name, value in english.items()}
    expected |= {"main/de": seconds_of(root, "main", "DE") ** (1 / 3), "radio": seconds_of(root, "radio") ** (1 / 3)}
    assert shares_drawn(task) == normalised(expected)
    assert list(task.datasets["dev"].named_items()) == ["calls/en", "main/de", "main/en"]
    train, main = task.datasets["train"], Corpus.of_split(root / "main/manifests", "train")
    german = [cut for item in train.named_items()["main/de"] for cut in train.load_item(0, item).cut_ids]
    assert sorted(german) == sorted(cut.id for cut in map(main.cut, range(len(main))) if cut.language == "DE")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--corpus-weight main=1", "no weight to calls, radio"),
        ("--corpus-weight mian=1", "names mian.*Give weights to calls, main, radio"),
        ("--corpus-weight main=-1", "NAME=WEIGHT"),
        ("--corpus-weight 0.5", "NAME=WEIGHT"),
        ("--corpus-weight main=0 --corpus-weight calls=0 --corpus-weight radio=0", "every --corpus-weight is 0"),
        ("--corpus-weight main=1 --mix-temperature 2", "both set the shares"),
        ("--corpus calls=elsewhere", "both named calls"),
        ("--corpus again={root}/calls/manifests", "given twice"),
        ("--corpus a/b=elsewhere", "cannot name a corpus"),
        ("--corpus elsewhere", "no train cuts in elsewhere"),
        ("--min-utterance-duration 50", "corpus calls: no train cut is left"),
    ],
)
def test_a_wrong_mix_is_refused_with_its_cause(root, flags, message):
    with pytest.raises(UserError, match=message):
        mixed(pretraining, root, flags.format(root=root))


def test_labels_of_two_codebooks_are_not_mixed(root, tmp_path):
    other = make_corpus(tmp_path, 4)
    label(other, lambda corpus, row: np.zeros(corpus.num_samples[row] // 320, int), 4, name="other")
    shutil.rmtree(other / "labels")
    (other / "other").rename(other / "labels")
    with pytest.raises(UserError, match="labels of main and other are from different codebooks"):
        pretraining(root / "main/manifests", f"--corpus other={other}")


def test_one_corpus_training_on_anothers_dev_cuts_gets_a_warning(root, tmp_path):
    shutil.copy(root / "main/manifests/cuts_dev.jsonl.gz", tmp_path / "cuts_train.jsonl.gz")
    assert not any("flatter" in note for note in mixed(finetuning, root).notes)
    notes = mixed(finetuning, root, f"--corpus leaky={tmp_path}").notes
    assert any(note.startswith("warning: leaky trains on cuts with the ids and lengths of main's") for note in notes)


def test_a_dev_set_counts_once_but_a_changed_copy_of_it_is_its_own(root, tmp_path):
    dirs = {"main": root / "main/manifests"}
    for name in ("same", "quiet"):
        dirs[name] = shutil.copytree(dirs["main"], tmp_path / name)
    path = dirs["quiet"] / "cuts_dev.jsonl.gz"
    cuts = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    for cut in cuts:
        cut["recording"]["transforms"] = [{"name": "Volume", "kwargs": {"factor": 0.1}}]
    path.write_bytes(gzip.compress("".join(json.dumps(cut) + "\n" for cut in cuts).encode()))
    assert list(Corpora(dirs, []).dev) == ["main", "quiet"]
