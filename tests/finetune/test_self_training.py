"""Self-training and teachers in `zipssl run`. Its stages run in this process, which is far quicker."""

import copy
import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch

from tests.finetune import tones
from tests.support import refusal, succeeding
from tests.train.kit import QUIET, SIZES
from zipssl.asr.loading import load_model
from zipssl.asr.search.ngrams import open_model
from zipssl.checkpoint import load_checkpoint, save_checkpoint
from zipssl.cli import find_command, main
from zipssl.tools import run, stages
from zipssl.tools.pipeline.averaging import write_average
from zipssl.tools.pipeline.calls import parse_stage

BRIEFLY = f"{QUIET} --num-updates 1 --batch-duration 4"
DEV = [("ab ba", "ab ba"), ("cab c", "cab c"), ("ba ƒa", "ba ƒa"), ("c ab", "c ba")]  # The last is an error to keep.


def write_folder(folder, pairs):
    folder.mkdir()
    for number, (said, text) in enumerate(pairs):
        soundfile.write(folder / f"{folder.name}{number}.wav", tones.speak(said)[0] * (1 - number / 100), 16000)
        if text:
            (folder / f"{folder.name}{number}.txt").write_text(text, "utf-8")


@pytest.fixture
def calls(tmp_path, texts, monkeypatch):
    """The stages that are run. Each model in `calls.models` replaces the result of one fine-tuning."""

    class Calls(list):
        models = ()

        def of(self, command):
            return [words for name, words in self if name == command]

    def run_stage(name, words):
        made.append((name, words := list(map(str, words))))
        if name != "finetune" or not made.models:
            return succeeding(find_command(name).main, *words, "--json").result
        path = Path(words[words.index("--exp-dir") + 1], "finetune.pt")
        if not path.exists():
            (path.parent / "checkpoints").mkdir(parents=True)
            path.with_name("metrics.jsonl").touch()
            tones.save(made.models[len(made.of("finetune")) - 1], path)
        figures = dict.fromkeys(["updates", "hours", "training_s", "audio_s_per_s", "rollbacks"], 0)
        return {"finished": True, "checkpoint": str(path), **figures}

    made = Calls()
    monkeypatch.setattr(stages, "run_stage", run_stage)
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "real", [(f"{word} {word}",) * 2 for word in tones.WORDS[:3]])
    write_folder(tmp_path / "audio", [(f"ab {text} ba", None) for text in texts[:12]])
    write_folder(tmp_path / "dev", DEV)
    return made


@pytest.fixture(scope="module")
def deaf_to(checkpoint):
    """The model that knows the tones, without some letters."""
    good = load_model(checkpoint).model

    def build(letters, penalty=1000):
        model = copy.deepcopy(good)
        bias = [tensor for name, tensor in model.ctc.state_dict().items() if name.endswith("bias")][-1]
        bias[[tones.TOKENIZER.symbols.index(letter) for letter in letters]] -= penalty
        return model

    return build


def run_with(*words, outcome=succeeding):
    return outcome(run.COMMAND.main, "--out", "out", *words, "--json")


def test_a_round_trains_a_student_on_both_kinds_of_text_and_a_worse_one_is_not_returned(calls, checkpoint):
    Path("text.txt").write_text("\n".join(" ".join(tones.WORDS[at:] + tones.WORDS[:at]) for at in range(6)), "utf-8")
    words = ["real", "audio", "--dev", "dev", "--rounds", 0, "--lm-text", "text.txt"]
    words += ["--finetune-flags", f"{BRIEFLY} --init {checkpoint} --keep-heads 1 --base-lr 1e-9"]
    words += ["--student-flags", "--keep-heads 0 --text-case upper"]
    result = run_with(*words).result
    account = result["self_training"]
    assert (account["best_round"], len(account["rounds"])) == (0, 2) and account["stopped"] in ("no_gain", "collapsed")
    assert result["checkpoint"] == "out/finetune-0/finetune.pt" and result["wer"] == 12.5 < account["rounds"][1]["wer"]
    log = Path(account["rounds"][1]["checkpoint"]).with_name("metrics.jsonl").read_text()
    assert "main/hours" in log and "pseudo/hours" in log
    assert json.loads(next(Path("out").glob("pseudo-*/pseudolabel.json")).read_text())["kept"]["cuts"] == 11
    assert "--lm" not in calls.of("pseudolabel")[0] and len(calls.of("lm")) == 2  # one for each case of letters

    usage = next(line for line in run.COMMAND.describe(result).splitlines() if line.startswith("to use it"))
    assert "--lm-bonus" in usage and succeeding(main, *shlex.split(usage)[4:-1], "dev/dev0.wav").output == "ab ba\n"
    calls.clear()
    Path("audio/audio0.wav").unlink()
    assert run_with(*words).result == result
    assert {name for name, _ in calls} == {"finetune", "report"}


@pytest.mark.parametrize(
    ("lost_letters", "flags", "best_round", "stopped"),
    [
        (["cƒ", "ƒ", "", "ƒ"], [], 2, "no_gain"),
        (["cƒ", "ƒ"], ["--self-training-rounds", 1], 1, "rounds"),
        (["ƒ", [*"abcƒ", "<unk>"]], [], 0, "collapsed"),
        (["abc"], [], 0, "collapsed"),
        (["ƒ"], ["--pseudolabel-flags", "--min-confidence 1"], 0, "nothing_kept"),
    ],
)
def test_rounds_go_on_while_dev_improves(calls, deaf_to, lost_letters, flags, best_round, stopped):
    calls.models = list(map(deaf_to, lost_letters))
    result = run_with("real", "audio", "--dev", "dev", "--rounds", 0, "--search-flags", "--head ctc", *flags).result
    account = result["self_training"]
    assert (account["best_round"], account["stopped"], len(account["rounds"])) == (
        best_round,
        stopped,
        len(lost_letters),
    )
    best = account["rounds"][best_round]
    assert (result["checkpoint"], result["cer"]) == (best["checkpoint"], min(each["cer"] for each in account["rounds"]))
    teachers = [words[words.index("--teacher") + 1] for words in calls.of("pseudolabel")]
    assert teachers == [each["checkpoint"] for each in account["rounds"][: len(teachers)]]
    assert run.COMMAND.describe(result).count("(best)") == 1


def test_a_student_goes_on_from_its_teacher_with_a_model_of_letters(calls, deaf_to):
    calls.models = [deaf_to("cƒ"), deaf_to("ƒ"), deaf_to("ƒ")]
    Path("text.txt").write_text("\n".join(tones.WORDS), "utf-8")
    words = ["real", "audio", "--dev", "dev", "--rounds", 0, "--lm-text", "text.txt", "--search-flags", "--head ctc"]
    result = run_with(*words, "--finetune-flags", "--init elsewhere.pt --tokens bpe --vocab_size=9").result
    students = [find_command("finetune").parse(each, "")[0] for each in calls.of("finetune")[1:]]
    teachers = [each["checkpoint"] for each in result["self_training"]["rounds"][:-1]]
    assert [(str(each.training.init), each.keep_heads) for each in students] == [(each, True) for each in teachers]
    assert not any(each.text.builds_tokens for each in students) and students[0].training.num_epochs
    assert "▁" in open_model(Path(result["lm"])).words and len(calls.of("lm")) == 1
    assert "--beam-size 32" in shlex.join(result["search"])


def test_the_mean_of_a_student_and_its_teacher_is_returned_if_it_beats_both(calls, deaf_to):
    calls.models = [deaf_to("ƒ", 18), deaf_to("c", 18)]
    words = ["real", "audio", "--dev", "dev", "--rounds", 0, "--search-flags", "--head ctc"]
    result = run_with(*words, "--self-training-rounds", 1).result
    assert Path(result["checkpoint"]) == Path(result["finetune"]["checkpoint"]).parent / "averaged/finetune.pt"
    assert result["wer"] == 12.5
    torch.testing.assert_close(load_checkpoint(Path(result["checkpoint"])).model, deaf_to("cƒ", 9).state_dict())
    calls.clear()
    assert run_with(*words, "--self-training-rounds", 1).result == result and not calls.of("decode")
    calls.clear()
    calls.models += [deaf_to("ƒ")]
    run_with(*words, "--self-training-rounds", 2)
    assert result["checkpoint"] in calls.of("pseudolabel")[0] and result["checkpoint"] in calls.of("finetune")[2]


def test_a_student_with_other_shapes_is_not_averaged(tmp_path, checkpoint):
    teacher = load_checkpoint(checkpoint)
    fewer = {name: tensor for name, tensor in teacher.model.items() if not name.startswith("ctc")}
    save_checkpoint(tmp_path / "finetune.pt", replace(teacher, model=fewer))
    assert write_average(checkpoint, tmp_path / "finetune.pt") is None


def test_the_mean_follows_its_student_and_is_mended(tmp_path, checkpoint, deaf_to):
    student = tmp_path / "finetune.pt"
    for penalty in (2, 8):
        os.utime(tones.save(deaf_to("c", penalty), student), (0, 0))
        write_average(checkpoint, student).write_bytes(b"PK, cut short")
        mean = load_checkpoint(write_average(checkpoint, student)).model
        torch.testing.assert_close(mean, deaf_to("c", penalty / 2).state_dict())


@pytest.mark.parametrize(
    ("units", "name", "search", "beam_size"),
    [
        ("tokens", "mine.lm", "--head ctc", 32),
        ("tokens", "mine.arpa.gz", "--decoding-method prefix_beam_search", 32),
        ("tokens", "mine.lm", "", 4),  # the transducer
        ("words", "mine.arpa", "--head ctc", 4),
    ],
)
def test_ctc_gets_a_wide_beam_with_a_finished_model_of_letters(
    calls, deaf_to, checkpoint, units, name, search, beam_size
):
    calls.models = [deaf_to("ƒ")]
    Path("text.txt").write_text("\n".join(tones.WORDS), "utf-8")
    succeeding(main, "lm", "text.txt", "--units", units, "--checkpoint", checkpoint, "--out", name)
    run_with("real", "--dev", "dev", "--rounds", 0, "--lm", name, f"--search-flags={search}")
    assert parse_stage("decode", calls.of("decode")[0])["beam_size"] == beam_size


def test_the_second_round_clusters_the_recogniser_and_keeps_those_labels(calls):
    words = ["real", "audio", "--dev", "dev", "--kmeans-flags", "--num-clusters 4", "--self-training-rounds", 0]
    words += ["--pretrain-flags", f"{SIZES} {BRIEFLY}", "--finetune-flags"]
    result = run_with(*words, BRIEFLY).result
    assert result["checkpoint"] == "out/finetune-2/finetune.pt"
    assert json.loads(Path("out/labels-2/report.json").read_text())["teacher"].endswith("out/finetune/finetune.pt")
    assert Path("out/finetune/decode-dev.json").exists()
    calls.clear()
    assert run_with(*words, f"{BRIEFLY} --num-updates 2").result["finetune"]["updates"] == 2
    assert [name for name, _ in calls] == ["pretrain", "finetune", "decode", "report"]


def test_a_round_of_pretraining_that_did_harm_is_shown_and_can_be_undone(calls, deaf_to):
    calls.models = [deaf_to("ƒ"), deaf_to(""), deaf_to("c")]
    words = ["real", "audio", "--dev", "dev", "--kmeans-flags", "--num-clusters 4", "--self-training-rounds", 0]
    words += ["--pretrain-flags", f"{SIZES} {BRIEFLY}", "--search-flags", "--head ctc", "--rounds", 3]
    result = run_with(*words).result
    assert json.loads(Path("out/labels-3/report.json").read_text())["teacher"].endswith("out/finetune-2/finetune.pt")
    assert [each["wer"] for each in result["pretraining_rounds"]] == [25, 12.5, result["wer"]]
    assert "with --rounds 2" in run.COMMAND.describe(result) and run_with(*words).result == result
    result = run_with(*words, "--rounds", 2).result
    assert result["wer"] == 12.5 and "--rounds" not in run.COMMAND.describe(result)


@pytest.mark.parametrize(
    "flags", ["--finetune-flags=--exp-dir mine", "--pretrain-flags=--init mine.pt", "--kmeans-flags=--teacher mine.pt"]
)
def test_a_users_own_folder_or_weights_leave_one_round(calls, flags):
    settings = run.COMMAND.parse(["real", "audio", "--dev", "dev", "--out", "out", flags], "")[0]
    assert run.prepare(settings).rounds == 1


def test_a_run_from_before_that_default_keeps_to_its_own_rounds(calls):
    words = ["real", "audio", "--dev", "dev", "--kmeans-flags", "--num-clusters 4"]
    words += ["--pretrain-flags", f"{SIZES} {BRIEFLY}", "--finetune-flags", BRIEFLY]
    run_with(*words, "--rounds", 1, "--self-training-rounds", 0)
    record = json.loads(Path("out/run.json").read_text())
    Path("out/run.json").write_text(json.dumps({key: record[key] for key in ("format_version", "prepare", "corpus")}))
    assert run_with(*words).result["checkpoint"] == "out/finetune/finetune.pt"
    run_with(*words, "--rounds", 2)
    assert json.loads(Path("out/labels-2/report.json").read_text())["teacher"].endswith("out/pretrain/pretrain.pt")


def test_a_student_is_masked_more_and_keeps_what_its_teacher_knew(calls, checkpoint):
    words = ["real", "audio", "--dev", "dev", "--rounds", 0, "--self-training-rounds", 1, "--finetune-flags"]
    rounds = run_with(*words, f"{BRIEFLY} --init {checkpoint} --keep-heads 1").result["self_training"]["rounds"]
    folders = (Path(each["checkpoint"]).with_name("checkpoints") for each in rounds)
    presets = [load_checkpoint(max(folder.glob("*.pt"))).training.preset for folder in folders]
    assert [each["augment"]["mask_prob"] for each in presets] == [0.1, 0.25]
    assert rounds[1]["wer"] == rounds[0]["wer"] == 12.5


def test_a_teacher_that_has_changed_starts_its_round_anew(calls, deaf_to):
    calls.models = [deaf_to("ƒ")] * 4
    words = ["real", "audio", "--dev", "dev", "--rounds", 0, "--search-flags", "--head ctc"]
    teacher, student = (each["checkpoint"] for each in run_with(*words).result["self_training"]["rounds"])
    tones.save(deaf_to("cƒ"), Path(teacher))
    account = run_with(*words, "--self-training-rounds", 1).result["self_training"]
    assert account["best_round"] == 1 and account["rounds"][1]["checkpoint"] != student and Path(student).exists()


def test_a_run_that_began_without_self_training_goes_on_without_it(calls, deaf_to):
    calls.models = [deaf_to("ƒ")]
    words = ["real", "audio", "--dev", "dev", "--rounds", 0]
    run_with(*words, "--self-training-rounds", 0)
    record = json.loads(Path("out/run.json").read_text())
    del record["self_training_rounds"]
    Path("out/run.json").write_text(json.dumps(record))
    assert "self_training" not in run_with(*words).result and not calls.of("pseudolabel")


def test_a_teacher_gives_a_recogniser_without_any_transcript(calls, checkpoint):
    words = ["audio", "--teacher", checkpoint, "--kmeans-flags", "--num-clusters 4", "--finetune-flags", BRIEFLY]
    words += ["--pretrain-flags", f"{SIZES} {BRIEFLY}"]
    message = run_with(*words, "--pseudolabel-flags", "--blank-penalty -50", outcome=refusal)
    assert "writes far less" in message and not calls.of("pretrain")
    shutil.rmtree("out/pseudo-teacher")
    result = run_with(*words).result
    assert (
        result["teacher"]["kept"]["cuts"] > 5
        and "wer" not in result
        and "is not scored" in run.COMMAND.describe(result)
    )
    assert "c" in load_model(Path(result["checkpoint"])).record.tokenizer.symbols


def test_a_users_own_mix_keeps_its_proportions(calls, deaf_to):
    calls.models = [deaf_to("ƒ")] * 2
    own = "--corpus more=elsewhere --corpus-weight main=2 --corpus-weight more=1"
    run_with("real", "audio", "--dev", "dev", "--rounds", 0, "--finetune-flags", own, "--search-flags", "--head ctc")
    weights = find_command("finetune").parse(calls.of("finetune")[1], "")[0].training.mix.weights
    assert weights == {"main": 2, "more": 1, "pseudo": 12}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("real --lm-text lost.txt", "cannot be read"),
        ("real --lm dev/dev0.txt", "give it as --lm-text"),
        ("real --lm-text dev/dev0.wav", "is not text"),
        ("real --lm-text dev/dev0.txt --lm-flags '--ordr 3'", "Did you mean --order"),
        ("real --lm-text dev/dev0.txt --search-flags '--decoding-method greedy_search'", "only to a beam search"),
        ("real --student-flags '--num-epochs 0'", "--num-epochs cannot be"),
        ("real --pseudolabel-flags '--keep-share 2'", "--keep-share cannot be"),
        ("real --dev dev --self-training-rounds 1", "needs untranscribed audio"),
        ("audio --self-training-rounds 1", "needs transcripts in dev"),
        ("audio --rounds 0", "nothing to train"),
    ],
)
def test_mistakes_are_refused_before_any_training(calls, words, message):
    assert message in run_with(*shlex.split(words), outcome=refusal)
    assert {name for name, _ in calls} <= {"prepare"}
