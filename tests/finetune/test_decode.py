import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import zipssl
from finetune.decode import COMMAND
from tests.finetune import tones
from tests.support import run_module
from zipssl.asr import scoring
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.loading import load_model
from zipssl.asr.search import attention
from zipssl.checkpoint import load_checkpoint, save_checkpoint
from zipssl.data.waveforms import encoder_inputs
from zipssl.errors import UserError

SEARCHES = {
    "transducer-greedy_search": [],
    "ctc-greedy_search": ["--head", "ctc"],
    "ctc-prefix_beam_search": ["--decoding-method", "prefix_beam_search"],
    "transducer-modified_beam_search": ["--decoding-method", "modified_beam_search"],
    "ctc-attention_rescoring": ["--decoding-method", "attention_rescoring"],
    "transducer-attention_rescoring": ["--decoding-method", "attention_rescoring", "--head", "transducer"],
    "attention-greedy_search": ["--head", "attention"],
}


def hypotheses(result):
    return [json.loads(line)["hypothesis"] for line in Path(result["results_file"]).read_text().splitlines()]


@pytest.mark.parametrize("name", SEARCHES)
def test_every_search_recognises_and_no_text_depends_on_the_batch(checkpoint, cuts, tmp_path, result_of, name):
    flags = ["--cuts", cuts, "--out", tmp_path, *SEARCHES[name]]
    result = result_of(COMMAND, "--checkpoint", checkpoint, *flags)
    assert f"{result['head']}-{result['decoding_method']}" == name
    # Seconds of training are too few for the attention decoder to spell on its own.
    assert result["head"] == "attention" or result["wer"] <= 10
    # Random weights are the harder case: every frame is a close call.
    random = tones.save(tones.untrained(), tmp_path / "random.pt")
    path = checkpoint if result["head"] == "attention" else random
    alone, together = (
        hypotheses(result_of(COMMAND, "--checkpoint", path, *flags, "--max-duration", s)) for s in (0.1, 99)
    )
    assert alone == together and any(alone)


@torch.no_grad()
def test_the_attention_decoder_generates_its_own_likeliest_tokens_and_then_ends(checkpoint):
    model = load_model(checkpoint).model
    frames, lengths, _ = model.encoder(*encoder_inputs([tones.speak("ba")[0]], model.encoder.config.input_spec))
    tokens = attention.greedy_batch(model.attention, frames[:1], torch.tensor([frames.shape[1]]), [99])[0].tokens
    logits = model.attention(frames, Targets(*tones.padded([tokens]), lengths))[0]
    assert tokens and logits.argmax(1).tolist() == [*tokens, 0]


def test_the_command_finds_a_bare_name_and_starts_with_the_wer(checkpoint, cuts, tmp_path):
    (tmp_path / "exp/finetune").mkdir(parents=True)
    (tmp_path / "exp/finetune/finetune.pt").write_bytes(checkpoint.read_bytes())
    printed = run_module("finetune.decode", "--checkpoint", "finetune.pt", "--cuts", cuts, cwd=tmp_path).stdout
    summary = json.loads((tmp_path / "exp/finetune/decode-dev.json").read_text())
    assert printed.startswith(f"WER {summary['wer']:.1f}% (95% interval")


@pytest.mark.parametrize("search", list(SEARCHES.values()), ids=list(SEARCHES))
def test_a_30_ms_clip_gives_empty_text_and_is_scored(tmp_path, result_of, search):
    cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {"blip": (tones.speak("c")[0][2400:2880], "c ab")})
    result = result_of(
        COMMAND, "--checkpoint", tones.save(tones.untrained(), tmp_path / "m.pt"), "--cuts", cuts, *search
    )
    assert (hypotheses(result), result["wer"], result["wer_details"]["deletions"]) == ([""], 100, 2)


def test_errors_are_aligned_and_nothing_is_left_out_silently(checkpoint, tmp_path, result_of):
    said = {"right": ("ab c", "AB, c!"), "wrong": ("ab c", "ba c cab"), "lost": ("ba", "ba"), "unlabelled": ("c", None)}
    clips = {name: (tones.speak(spoken)[0], text) for name, (spoken, text) in said.items()}
    cuts = tones.write_cuts(tmp_path / "cuts_test.jsonl", clips)
    (tmp_path / "lost.wav").unlink()
    result = result_of(COMMAND, "--checkpoint", checkpoint, "--cuts", cuts, "--out", tmp_path, "--head", "ctc")
    assert (result["wer"], result["utterances"], result["untranscribed"], result["unreadable"]) == (50, 3, 1, 1)
    assert "wrong: (ba->ab) c (cab->*)" in Path(result["errors_file"]).read_text()
    assert [each["id"] for each in json.loads((tmp_path / "decode-test.json").read_text())["worst"]] == [
        "wrong",
        "lost",
    ]


def test_a_language_model_and_a_blank_penalty_steer_the_search(checkpoint, tmp_path, result_of):
    cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {"one": (tones.speak("cab")[0], "ab")})
    (tmp_path / "lm.arpa").write_text("\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.3 AB\n\\end\\\n")
    flags = ["--checkpoint", checkpoint, "--cuts", cuts, "--out", tmp_path]
    beam = ["--decoding-method", "prefix_beam_search", "--beam-size", 8]
    assert hypotheses(result_of(COMMAND, *flags, *beam)) == ["cab"]
    assert hypotheses(result_of(COMMAND, *flags, *beam, "--lm", tmp_path / "lm.arpa", "--lm-scale", 1)) == ["ab"]
    for head in ("ctc", "transducer"):
        assert hypotheses(result_of(COMMAND, *flags, "--head", head, "--blank-penalty", -50)) == [""]


def test_a_language_model_that_lacks_the_words_is_refused(checkpoint, cuts, tmp_path, refusal_of):
    def search(words):
        entries = "".join(f"-1 {word}\n" for word in ["<s>", "</s>", *words])
        (tmp_path / "lm.arpa").write_text(
            f"\\data\\\nngram 1={len(words) + 2}\n\\1-grams:\n{entries}\\end\\\n", "utf-8"
        )
        return {"decoding_method": "prefix_beam_search", "lm": tmp_path / "lm.arpa"}

    half = search(tones.WORDS[:3])
    flags = ["--decoding-method", half["decoding_method"], "--lm", half["lm"]]
    message = refusal_of(COMMAND, "--checkpoint", checkpoint, "--cuts", cuts, *flags)
    assert "does not know" in message and "'bcƒ'" in message and "'cab'" not in message
    text = " ".join(tones.WORDS * 2)
    with pytest.raises(UserError, match=r"deletes \d+% of what is heard"):
        zipssl.load_recognizer(checkpoint, lm_scale=2, **search(["aaaaaa"])).transcribe(tones.speak(text)[0])
    assert zipssl.load_recognizer(checkpoint, **search(tones.WORDS)).transcribe(tones.speak(text)[0]) == text


def test_dev_and_every_test_set_are_scored_by_name_without_a_train_set(checkpoint, tmp_path, result_of, capsys):
    spoken = tones.speak("ab c")[0]
    texts = {"dev": "ab c", "test": "ab ba", "test_noisy": "<s> ab [cough] c ba ba </s>", "test_blind": None}
    for name, text in texts.items():
        plain = tones.write_cuts(tmp_path / "plain.jsonl", {name: (spoken, text)})
        (tmp_path / f"cuts_{name}.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    flags = ["--checkpoint", checkpoint, "--manifest-dir", tmp_path, "--out", tmp_path, "--head", "ctc"]
    result = result_of(COMMAND, *flags)
    assert {name: each["wer"] for name, each in result["sets"].items()} == {"dev": 0, "test": 50, "test_noisy": 50}
    assert result["wer"] == 0 and json.loads((tmp_path / "decode-test_noisy.json").read_text())["wer"] == 50
    assert "== test_noisy\nWER 50.0%" in COMMAND.describe(result)
    messages = capsys.readouterr().err
    assert "cuts_test_blind.jsonl.gz has no transcripts" in messages and "test_noisy: left out 3 tags" in messages
    (tmp_path / "cuts_dev.jsonl.gz").write_bytes(gzip.compress(b""))
    result = result_of(COMMAND, *flags)
    assert (result["wer"], list(result["sets"])) == (50, ["test", "test_noisy"])


def test_a_checkpoint_of_the_first_release_scores_by_its_own_rule(checkpoint, tmp_path, result_of):
    saved = load_checkpoint(checkpoint)
    first_rule = {"normalisation": {"case": "lower", "keep_punctuation": False}}
    save_checkpoint(tmp_path / "old.pt", replace(saved, task=saved.task | first_rule))
    cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {"one": (tones.speak("ab")[0], "ab [noise]")})
    flags = ["--cuts", cuts, "--out", tmp_path, "--head", "ctc"]
    rates = [result_of(COMMAND, "--checkpoint", path, *flags)["wer"] for path in (tmp_path / "old.pt", checkpoint)]
    assert rates == [50, 0]


def test_rates_count_words_characters_and_mixed_units():
    scores = scoring.score(["我用 phone 打电话", "", "a b"], ["我用 fone 打电", "extra", "a b"])
    assert [scores[name] for name in ("wer", "cer", "mer")] == pytest.approx([300 / 5, 800 / 12, 300 / 8])
    assert [scores["mer_details"][name] for name in scoring.COUNTS] == [1, 1, 1, 8]


def test_the_interval_is_the_binomial_one_for_single_words_in_any_order():
    heard = ["b"] * 80 + ["a"] * 320
    interval = scoring.score(["a"] * 400, heard)["wer_details"]["interval"]
    assert interval == pytest.approx(20 + np.array([-196, 196]) * (0.2 * 0.8 / 400) ** 0.5, abs=0.5)
    assert interval == scoring.score(["a"] * 400, heard[::-1])["wer_details"]["interval"]


def test_averaging_takes_the_latest_checkpoints_up_to_the_named_one(tmp_path, cuts, refusal_of):
    models = {update: tones.untrained(seed=update) for update in (10, 20, 30, 40)}
    for update, model in models.items():
        tones.save(model, tmp_path / f"checkpoints/update-{update:09}.pt", update)
    best = tones.save(models[30], tmp_path / "best-valid.pt", 30)
    for path, updates in ((best, (20, 30)), (tmp_path / "checkpoints/update-000000040.pt", (20, 30, 40))):
        states = [models[update].state_dict() for update in updates]
        mean = {key: sum(state[key] for state in states) / len(states) for key in states[0]}
        torch.testing.assert_close(dict(load_model(path, len(updates)).model.state_dict()), mean)
    assert "Give --avg 3 or less" in refusal_of(COMMAND, "--checkpoint", best, "--cuts", cuts, "--avg", 4)
    tones.save(tones.untrained(HeadSettings()), tmp_path / "checkpoints/update-000000025.pt", 25)
    assert "of another model" in refusal_of(COMMAND, "--checkpoint", best, "--cuts", cuts, "--avg", 2)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"stage": "pretrain"}, [], "finetune.train --init"),
        ({"task": {}}, [], "does not hold the model"),
        ({}, ["--decoding-method", "modified_beam_search"], "no transducer head"),
        ({}, ["--decoding-method", "attention_rescoring"], "no attention head"),
        ({}, ["--lm", "lm.arpa"], "prefix_beam_search"),
        ({}, ["--lm", "absent.arpa", "--decoding-method", "prefix_beam_search"], "absent.arpa"),
        ({}, ["--head", "transducer", "--decoding-method", "prefix_beam_search"], "does not search"),
        ({}, ["--out", "/dev/null/results"], "Give --out"),
    ],
)
def test_mistakes_get_one_message(tmp_path, cuts, refusal_of, changes, flags, message):
    path = tones.save(tones.untrained(HeadSettings()), tmp_path / "m.pt", **changes)
    assert message in refusal_of(COMMAND, "--checkpoint", path, "--cuts", cuts, *flags)


def test_cuts_without_transcripts_are_refused(checkpoint, tmp_path, refusal_of):
    cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {"one": (tones.speak("c")[0], None)})
    assert "finetune.transcribe" in refusal_of(COMMAND, "--checkpoint", checkpoint, "--cuts", cuts)
