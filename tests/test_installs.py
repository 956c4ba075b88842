"""The five commands, as written: in the checkout, and in an empty folder after each way of installing."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support import ROOT, run_json, run_module
from tests.train.kit import make_corpus
from zipssl.cli import COMMANDS

TLS = "import ssl, urllib.request; assert ssl.create_default_context().check_hostname and ssl.OPENSSL_VERSION"
SHORT = "--num-updates 2 --batch-duration 8 --precision fp32"


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def copy_of_checkout(folder):
    def ignored(parent, names):
        at_top = {"exp", "data", "tests", "docs"} if parent == str(ROOT) else set()
        return [name for name in names if name.startswith(".") or name in {"__pycache__", *at_top}]

    return shutil.copytree(ROOT, folder, ignore=ignored)


def bare_python(folder):
    """A new environment that borrows this one's libraries, but not its .pth files, and so not its zipssl."""
    venv.create(folder)
    site = sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder})
    with open(f"{site}/zz_borrowed.pth", "w") as file:
        print(sysconfig.get_path("purelib"), file=file)
    return folder / "bin" / "python"


@pytest.mark.parametrize("way", ["checkout", "wheel", "git", "editable"])
def test_the_five_commands(tmp_path, way):
    source, python = copy_of_checkout(tmp_path / "source"), bare_python(tmp_path / "env")
    pip, offline = [python, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    install = [*pip, "install", "--ignore-installed", *offline]
    if way == "wheel":
        call(*pip, "wheel", *offline, source, cwd=tmp_path)
        call(*install, *tmp_path.glob("*.whl"), cwd=tmp_path)
    elif way == "git":
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=source)
        call(*install, f"git+file://{source}", cwd=tmp_path)
    elif way == "editable":
        call(*install, "--editable", source, cwd=tmp_path)
    work = source if way == "checkout" else tmp_path / "empty"
    make_corpus(work / "made", num_train=14, num_dev=1)
    (work / "made/train").rename(work / "my_corpus")

    call(python, "-c", TLS, cwd=work)
    call(python, "-m", "manifests.prepare", "my_corpus/", cwd=work)
    call(python, "-m", "ssl.kmeans", cwd=work)
    call(python, "-m", "ssl.pretrain", "--world-size", 8 if way == "wheel" else 2, *SHORT.split(), cwd=work)
    call(python, "-m", "finetune.train", "--init", "pretrain.pt", *SHORT.split(), cwd=work)
    assert call(python, "-m", "finetune.decode", "--checkpoint", "finetune.pt", cwd=work).startswith("WER ")
    if way != "checkout":
        assert "pretrain" in call(python.with_name("zipssl"), "--help", cwd=work)
        call(python, "-c", "from zipssl.tools.demo import CORPUS; assert list(CORPUS.glob('*.opus'))", cwd=work)
    if way == "wheel":
        check_the_wheel(next(tmp_path.glob("*.whl")), python, work)


def check_the_wheel(wheel, python, work):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.partition("/")[0] for name in names if name.endswith(".py")}
    assert packages == {"zipssl", "ssl", "manifests", "kmeans", "finetune", "zipcore"}
    assert {name for name in names if name.startswith("zipcore/")} == {"zipcore/__init__.py", "zipcore/errors.py"}
    assert "zipssl/configs/train.slurm" in names

    for stage in ("finetune", "kmeans", "manifests"):
        (work / f"{stage}.py").write_text("raise SystemExit('a script of the user was imported')")
    zipssl = python.with_name("zipssl")
    plan = call(zipssl, "plan", "--config", "base-pretrain", "--exp-dir", "other", "--json", cwd=work)
    assert json.loads(plan)["batch_duration"] == 4800
    loaders = "import zipssl; zipssl.load_encoder('pretrain.pt'); zipssl.load_recognizer('finetune.pt')"
    call(python, "-c", loaders, cwd=work)
    call(zipssl, "finetune", "--exp-dir", "other", "--world-size", 2, *SHORT.split(), cwd=work)
    for name in COMMANDS:
        assert call(python, "-m", "zipssl", name, "--help", cwd=work).startswith(f"usage: zipssl {name}")


def test_help_needs_no_heavy_import():
    code = """
import contextlib, io, sys
from zipssl.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as text:
        main([name, "--help"])
    assert text.getvalue().startswith(f"usage: zipssl {name}"), name
    assert not {"torch", "lhotse", "faiss", "sklearn", "matplotlib"} & sys.modules.keys(), name
"""
    call(sys.executable, "-c", code, cwd=ROOT)


def test_run_does_two_rounds_and_a_repeat_changes_nothing(tmp_path):
    make_corpus(tmp_path, num_train=12, num_dev=2)
    words = [
        "run",
        "train",
        "--dev",
        "dev",
        "--out",
        "out",
        "--rounds",
        2,
        "--kmeans-flags",
        "--num-clusters 8 --layer 1",
    ]
    words += ["--pretrain-flags", SHORT, "--finetune-flags", SHORT]
    result = run_json("zipssl", *words, cwd=tmp_path)
    first, second = (
        json.loads((tmp_path / f"out/{name}/report.json").read_text()) for name in ("manifests/labels", "labels-2")
    )
    assert first["teacher"] is None and second["teacher"].endswith("finetune/finetune.pt")
    assert second["layer"] == 1
    assert "<html" in (tmp_path / result["report"]).read_text()
    next(tmp_path.glob("train/*/*.wav")).unlink()
    written = (tmp_path / result["checkpoint"]).stat().st_mtime_ns
    again = run_module("zipssl", *words, cwd=tmp_path)
    assert again.stdout.splitlines()[-1] == f"WER {result['wer']:.1f}%"
    assert all(
        summary in again.stderr for summary in ("train: 12 cuts", "keeping the labels of round 2", "Aligned errors: ")
    )
    assert (tmp_path / result["checkpoint"]).stat().st_mtime_ns == written


def test_the_demo_corpus_is_small_and_its_dev_sentences_are_new():
    corpus = ROOT / "zipssl/tools/demo_corpus"
    assert sum(path.stat().st_size for path in corpus.iterdir()) <= 4_000_000
    train, dev = (
        {line.split("\t")[4] for line in (corpus / name).read_text().splitlines()[1:]}
        for name in ("train.tsv", "dev.tsv")
    )
    assert len(dev) > 50 and not train & dev
