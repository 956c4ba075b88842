"""`zipssl lm`, against Kneser-Ney written out from its definition."""

import gzip
import math
from collections import Counter

import numpy as np
import pytest

from tests.finetune import tones
from tests.support import refusal, succeeding
from zipssl.asr.search.arpa import read_arpa
from zipssl.asr.search.fusion import TokenFusion, read_fusion
from zipssl.asr.search.ngrams import open_model
from zipssl.asr.text import Normalisation
from zipssl.errors import UserError
from zipssl.tools.lm import COMMAND


def sentences(seed, count):
    generator = np.random.default_rng(seed)
    return [[f"w{min(rank, 150)}" for rank in generator.zipf(1.4, generator.integers(1, 8))] for _ in range(count)]


def build(folder, text, *flags, name="model.lm"):
    (folder / "text.txt").write_bytes(text if isinstance(text, bytes) else "\n".join(map(" ".join, text)).encode())
    succeeding(COMMAND.main, folder / "text.txt", "--out", folder / name, *flags)
    return folder / name


def kneser_ney(text, order):
    padded = [("<s>", *words, "</s>") for words in text]
    raw = Counter(s[i : i + n] for s in padded for n in range(1, order + 1) for i in range(len(s) - n + 1))
    follows = Counter(ngram[1:] for ngram in raw)
    counts = {g: raw[g] if len(g) == order or g[0] == "<s>" else follows[g] for g in raw if g != ("<s>",)}
    discounts = {}
    for n in range(1, order + 1):
        t = Counter(count for ngram, count in counts.items() if len(ngram) == n)
        found = [k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] for k in (1, 2, 3) if t[k] and t[k + 1]]
        discounts[n] = [0, *(found if len(found) == 3 and min(found) > 0 else (0.5, 1, 1.5))]

    def prob(history, word):
        lower = prob(history[1:], word) if history else 1 / sum(len(ngram) == 1 for ngram in raw)
        after = {ngram[-1]: count for ngram, count in counts.items() if ngram[:-1] == history}
        taken = {each: discounts[len(history) + 1][min(count, 3)] for each, count in after.items()}
        kept = after.get(word, 0) - taken.get(word, 0)
        return (kept + sum(taken.values()) * lower) / sum(after.values()) if after else lower

    return prob


@pytest.mark.parametrize(("order", "count"), [(1, 300), (2, 3), (3, 300), (4, 300), (12, 20)])
def test_both_files_hold_the_probabilities_of_the_definition(tmp_path, order, count):
    text = sentences(order, count)
    prob, mapped = kneser_ney(text, order), open_model(build(tmp_path, text, "--order", order))
    arpa = build(tmp_path, text, "--order", order, name="model.arpa.gz")
    succeeding(COMMAND.main, arpa, "--out", tmp_path / "converted")
    for model in (mapped, read_arpa(arpa).respelled(), open_model(tmp_path / "converted")):
        for words in [*text[:3], *sentences(99, 6)]:
            history = ("<s>",)
            for end, word in enumerate([*words, "</s>"]):
                log_prob, history = model.log_prob(history, word)
                context = ("<s>", *words[:end])[max(end + 2 - order, 0) :]
                assert math.exp(log_prob) == pytest.approx(prob(context, word), rel=1e-4)


@pytest.mark.parametrize("prune", [0, 1, 3, 10_000])
def test_every_history_has_a_total_of_one_however_much_is_pruned(tmp_path, prune):
    text = sentences(0, 300)
    model = open_model(build(tmp_path, text, "--prune", prune, "--order", 3))
    for history in [("<s>",), ("<s>", "w1"), ("w1", "w2"), ("<unk>", "w1"), *(tuple(each[-2:]) for each in text[:20])]:
        assert sum(math.exp(model.log_prob(history, word)[0]) for word in model.unigrams) == pytest.approx(1, abs=1e-5)
    bigrams = Counter(pair for words in text for pair in zip(["<s>", *words], [*words, "</s>"], strict=True))
    assert sum(len(each.ngrams) for each in model.orders[1:2]) == sum(count > prune for count in bigrams.values())


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffAb, BA!\r\n\r\n<s> c [cough] </s>\r\n".encode(),
        "ab  ba\r\nc".encode("utf-16"),
        gzip.compress(b"ab\tba\nc"),
    ],
)
def test_text_gives_the_same_model_however_it_was_saved(tmp_path, content):
    assert build(tmp_path, content).read_bytes() == build(tmp_path, b"ab ba\nc\n", name="clean").read_bytes()


def test_a_model_of_tokens_is_built_from_the_train_cuts_alone(tmp_path):
    manifests = tones.write_manifests(tmp_path / "m", train=[("c", "AB ba"), ("c", None)], dev=[("c", "c")])
    checkpoint = tones.save(tones.untrained(), tmp_path / "model.pt")
    succeeding(COMMAND.main, manifests, "--out", tmp_path / "lm", "--units", "tokens", "--checkpoint", checkpoint)
    fusion = read_fusion(tmp_path / "lm", tones.TOKENIZER, Normalisation(), 1, 0)
    assert isinstance(fusion, TokenFusion) and fusion.model.words[3:] == ["▁", "a", "b"] and fusion.model.order == 7


@pytest.mark.parametrize(("flags", "units"), [([], "tokens"), (["--units", "words"], "words")])
def test_a_recogniser_of_letters_gets_a_model_of_letters(tmp_path, flags, units):
    checkpoint = tones.save(tones.untrained(), tmp_path / "model.pt")
    words = open_model(build(tmp_path, b"ab ba", "--checkpoint", checkpoint, *flags)).words[3:]
    assert words == {"tokens": ["▁", "a", "b"], "words": ["ab", "ba"]}[units]


def test_a_stray_nul_does_not_make_a_text_binary(tmp_path):
    clean = build(tmp_path, b"the old mill\nthe cat", name="a.arpa").read_text()
    assert build(tmp_path, b"the old mill\0\nthe cat", name="b.arpa").read_text() == clean


def test_mistakes_are_refused_and_nothing_is_lost(tmp_path):
    model, text, arpa = build(tmp_path, b"ab ba"), tmp_path / "text.txt", build(tmp_path, b"ab ba", name="m.arpa")
    out = ["--out", tmp_path / "new"]
    assert "one of the inputs" in refusal(COMMAND.main, text, "--out", text) and text.read_text() == "ab ba"
    assert "is not text" in refusal(COMMAND.main, model, *out)
    assert "only be converted" in refusal(COMMAND.main, arpa, text, *out)
    assert "absent.txt" in refusal(COMMAND.main, text, tmp_path / "absent.txt", *out)
    text.write_text("...\n")
    assert "no words" in refusal(COMMAND.main, text, *out) and not (tmp_path / "new").exists()


@pytest.mark.parametrize("kept", [20, 60, -1])
def test_a_model_that_was_cut_short_is_refused(tmp_path, kept):
    path = build(tmp_path, b"ab ba")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match="is damaged"):
        read_fusion(path, tones.TOKENIZER, Normalisation(), 1, 0)
