"""The machinery of scripts/gpu-check. Its parts are rehearsed by `scripts/gpu-check --device cpu`."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from scripts.gpu_check.bundle import copy_some_speech
from tests.support import ROOT, environment
from tests.train.kit import wait_until

# A stand-in for pytest that never ends, with a child that ignores an interrupt.
STUCK = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.fork():
    print("the child is", os.getpid())
time.sleep(1000)
"""


def write_wheel(folder, name, files):
    folder.mkdir(parents=True, exist_ok=True)
    info = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {f"{name}-1.dist-info/{key}": text for key, text in info.items()}).items():
            wheel.writestr(path, text)


def has_ended(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] == "Z"


def test_a_stuck_part_is_ended_whole_and_the_others_still_report(tmp_path):
    write_wheel(tmp_path / "bundle/wheels", "stuck", {"pytest.py": STUCK})
    write_wheel(tmp_path / "bundle/wheels", "numpy", {"numpy.py": "raise ImportError('the machine had its own')"})
    (tmp_path / "empty").mkdir()

    def check(words):
        command = [ROOT / "scripts/gpu-check", *words.split(), "--device=cpu", "--bundle=bundle", "--work-dir=work"]
        env = environment(PYTHON=sys.executable, OUT=tmp_path / "out")
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)

    done = check("tests speech --part-seconds 3")
    assert done.returncode == 1, done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:3]] == [["tests", "failed"], ["speech", "skipped"]]
    child = (tmp_path / "out/log.txt").read_text().partition("the child is ")[2].split()[0]
    wait_until(lambda: has_ended(child), "the part's child has ended", 10)
    assert [path.name for path in tmp_path.glob("work/site-*/*.py")] == ["pytest.py"]

    assert check("speech --speech empty").returncode == 1
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["tests"]["summary"] == "pytest did not end within the part's 3 s"
    assert summary["speech"]["status"] == "failed" and "no *.trans.txt" in summary["speech"]["summary"]


def test_speech_is_taken_in_whole_chapters_up_to_a_size(tmp_path):
    for place, size in {"train/1/1": 300, "train/1/2": 900, "train/2/1": 400, "dev/3/1": 50, "dev/4/1": 60}.items():
        (chapter := tmp_path / "all" / place).mkdir(parents=True)
        (chapter / "a.trans.txt").write_text("")
        (chapter / "a.flac").write_bytes(bytes(size))
    some = copy_some_speech(tmp_path / "all", tmp_path / "some", 1000)
    assert sorted(str(path.parent.relative_to(some)) for path in some.rglob("a.flac")) == [
        "dev/3/1",
        "train/1/1",
        "train/2/1",
    ]
