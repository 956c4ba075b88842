import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from kmeans.command import COMMAND as KMEANS
from tests.tools.calls import output_of, refusal_of, result_of
from tests.train.kit import flags_for, read_lines
from zipssl.pretrain.command import COMMAND as PRETRAIN

AWKWARD = "<script>x<b>&amp;\"'$\\frac$ {{7*7}} 中文 שלום"


class Page(HTMLParser):
    """The elements in order, each as (tag, attributes, the text that follows its start)."""

    def __init__(self, *words):
        super().__init__()
        self.result, self.elements = result_of("report", *words), []
        self.source = Path(self.result["report"]).read_text("utf-8")
        self.feed(self.source)
        self.text = " ".join("".join(texts) for _, _, texts in self.elements)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs), []))

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2].append(data)

    def texts(self, wanted):
        return [(texts or [""])[0].strip() for tag, _, texts in self.elements if tag == wanted]

    def chart(self, label):
        return re.search(f'<svg[^>]*aria-label="{label}".*?</svg>', self.source, re.DOTALL)[0]

    def lines(self, label):
        """The points of each curve, in the picture's coordinates."""
        paths = re.findall(r'<path d="([^"]*)" clip-path[^>]*stroke-width: 1.5', self.chart(label))
        return [[tuple(map(float, point)) for point in re.findall(r"[ML] (\S+) (\S+)", path)] for path in paths]

    def statuses(self):
        return {run["name"]: run["status"] for run in self.result["runs"]}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_whole_project_on_one_page_that_needs_nothing_else(copied):
    KMEANS.main(["--manifest-dir", copied / "manifests", "--label-dir", copied / "labels-2", "--num-clusters", 7])
    page = Page(copied)
    assert page.result["report"] == str(copied / "report.html") and not page.result["unreadable"]
    assert page.statuses() == {"pretrain": "finished", "finetune": "finished"}
    labels = [attributes["aria-label"] for tag, attributes, _ in page.elements if tag == "svg"]
    assert labels[:4] == ["Loss", "Accuracy", "Learning rate", "Throughput"] and "CTC loss" in labels
    assert "of 7 clusters used" in page.text

    decoding = json.loads((copied / "finetune/decode-dev.json").read_text())
    assert page.result["runs"][1]["wer"] == {"dev": decoding["wer"]} and f"{decoding['wer']:.1f}%" in page.text
    errors = [pair for each in decoding["worst"] for pair in each["alignment"] if pair[0] != pair[1]]
    assert errors and list(map(list, zip(page.texts("del"), page.texts("ins"), strict=True)))[1:] == errors

    ids = [attributes["id"] for _, attributes, _ in page.elements if "id" in attributes]
    links = [value for _, each, _ in page.elements for name, value in each.items() if name in ("href", "src")]
    assert len(ids) == len(set(ids)) and set(links + re.findall(r"url\((.*?)\)", page.source)) <= {
        f"#{id}" for id in ids
    }
    assert not re.search(r"<script|<link|@import|https?:", page.source)


def test_a_users_own_task_gets_a_section_and_a_chart_for_each_metric(project, own_task, tmp_path):
    page = Page(own_task, project / "pretrain", "--out", tmp_path)
    assert page.statuses() == {"project/pretrain": "finished", "own": "finished"} and not page.result["unreadable"]
    assert page.texts("h2") == ["Pretraining", "first-note"] and page.result["runs"][1]["stage"] == "first-note"
    page, lines = Page(own_task, "--out", tmp_path), read_lines(own_task / "metrics.jsonl")
    assert page.texts("figcaption") == ["Loss", "Accuracy", "Learning rate", "Throughput"]
    assert len(page.lines("Accuracy")[0]) == len(lines) and f"{lines[-1]['valid_accuracy']:#.4g}" in page.texts(
        "strong"
    )


def test_runs_are_overlaid_against_hours(copied, tmp_path):
    lines = read_lines(copied / "pretrain/metrics.jsonl")
    other = shutil.copytree(copied / "pretrain", tmp_path / "other/pretrain")
    write_lines(other / "metrics.jsonl", [line | {"hours": line["hours"] / 2} for line in lines])
    page = Page(copied / "pretrain", other, other, "--out", tmp_path / "new/both.html")
    assert list(page.statuses()) == ["copy/pretrain", "other/pretrain"]
    whole, halved = page.lines("Loss")
    assert len(whole) == len(lines) and whole[-1][0] - whole[0][0] == pytest.approx(2 * (halved[-1][0] - halved[0][0]))
    losses = [line["loss"] for line in lines]
    assert whole.index(min(whole, key=lambda point: point[1])) == losses.index(max(losses))


def test_a_recovery_is_marked_and_a_failure_explained(project, tmp_path):
    flags = "--batch-duration 2 --regularisers 0 --base-lr 50 --num-updates 24"
    PRETRAIN.main(flags_for("pretrain", project / "manifests", tmp_path / "recovered", flags))
    refusal_of(
        "pretrain", *flags_for("pretrain", project / "manifests", tmp_path / "died", f"{flags} --auto-recover 0")
    )
    events = [event for event in read_lines(tmp_path / "recovered/events.jsonl") if event["kind"] == "rollback"]
    page = Page(tmp_path)
    assert page.statuses() == {"died": "failed", "recovered": "finished"} and "the run diverged" in page.text
    assert events and page.chart("Loss").count('class="recovery"') == len(events)
    assert "stroke-dasharray" in page.chart("Loss") and f"recovered: {events[0]['text']}" in page.texts("title")


def test_names_and_transcripts_stay_text(copied):
    folder = (copied / "finetune").rename(copied / AWKWARD)
    decoding = json.loads((folder / "decode-dev.json").read_text())
    decoding["worst"][0] |= {"id": AWKWARD, "alignment": [[AWKWARD, AWKWARD], [AWKWARD, ""]]}
    (folder / "decode-<b>.json").write_text(json.dumps(decoding | {"commonest_errors": {AWKWARD: 1}}))
    write_lines(
        folder / "events.jsonl", [{"kind": "rollback", "update": 2, "hours": 0.001, "text": f"</svg>{AWKWARD}"}]
    )
    page = Page(folder)
    assert not page.texts("script") and page.texts("b") == ["▼"]
    assert AWKWARD in page.texts("bdi") and AWKWARD in page.texts("del") and AWKWARD in page.texts("span")
    assert f"{AWKWARD}: </svg>{AWKWARD}" in page.texts("title")


def test_a_live_run_and_then_a_killed_one(copied):
    folder = copied / "pretrain"
    (folder / "pretrain.pt").unlink()
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:5]) + lines[5][:20])
    hold = "import fcntl, sys; fcntl.lockf(lock := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, folder / ".lock"], **pipes) as trainer:
        trainer.stdout.readline()
        assert "pretrain: pretrain, training, 5 updates" in output_of("report", folder)
        trainer.kill()
    (folder / "metrics.jsonl").unlink()
    page = Page(folder)
    assert page.statuses() == {"pretrain": "stopped"} and "No update has been logged yet" in page.text


@pytest.mark.filterwarnings("error")
def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    losses = {7000: 90.0, 7001: None}
    lines = [{"update": i, "hours": i / 7, "loss": losses.get(i, 1.0), "lr": 0} for i in range(1, 20_000)]
    write_lines(tmp_path / "metrics.jsonl", lines)
    page = Page(tmp_path)
    assert len(page.source) < 100_000 and ">50</text>" in page.chart("Loss")


def test_a_damaged_file_costs_only_its_own_part(copied):
    folder = copied / "finetune"
    (folder / "config.json").write_text("[]")
    (folder / "decode-cut.json").write_text('{"wer": 1')
    (folder / "decode-new.json").write_text('{"format_version": 99}')
    write_lines(folder / "events.jsonl", [{"kind": "rollback"}])
    write_lines(folder / "metrics.jsonl", [{"update": 1, "hours": 0.1, "loss": None}, {"loss": "high"}, {}])
    page = Page(folder)
    assert len(page.result["unreadable"]) == 5 and all(fault in page.text for fault in page.result["unreadable"])
    assert list(page.result["runs"][0]["wer"]) == ["dev"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_unicode(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    write_lines(folder / "metrics.jsonl", [])
    assert "caf\\udce9" in output_of("report", tmp_path).encode().decode()


def test_bad_input_is_refused(copied, tmp_path):
    metrics = copied / "pretrain/metrics.jsonl"
    assert "no folder" in refusal_of("report", copied, tmp_path / "absent")
    assert "not a folder" in refusal_of("report", metrics)
    assert "holds no run" in refusal_of("report", copied / "manifests")
    assert "would overwrite" in refusal_of("report", copied, "--out", metrics)
    assert "cannot write" in refusal_of("report", copied / "pretrain", "--out", metrics / "page.html")
    assert read_lines(metrics) and not (copied / "report.html").exists()
