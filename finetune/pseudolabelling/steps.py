"""Choose the cuts, transcribe them, filter, and write the manifest dir."""

import os
from itertools import islice

import numpy as np
import torch

from finetune.pseudolabelling.filters import REASONS, count_characters, judge
from finetune.pseudolabelling.huggingface import open_huggingface
from finetune.pseudolabelling.output import write_manifests
from finetune.pseudolabelling.result import Amount, PseudolabelResult
from finetune.pseudolabelling.settings import PseudolabelSettings
from finetune.pseudolabelling.shards import HEADER_NAME, Shards, is_readable
from finetune.pseudolabelling.teacher import CheckpointTeacher, Teacher
from finetune.references import reference_rows
from zipssl.asr.text import Normalisation
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.epoch_order import IntArray
from zipssl.devices import gpu_batch_s
from zipssl.errors import UserError
from zipssl.files import file_lock, write_json
from zipssl.messages import warn
from zipssl.models.teachers import is_transformers_model

_SAMPLED_CUTS, _SAMPLED_TRANSCRIPTS = 7, 20_000
_COLLAPSED_RATE_SHARE, _COLLAPSED_EMPTY_SHARE = 0.5, 0.5


def pseudolabel(settings: PseudolabelSettings) -> PseudolabelResult:
    out, corpus = settings.out, Corpus.of_split(settings.manifest_dir, "train")
    if any(out.glob("cuts_*.jsonl.gz")) and not (out / HEADER_NAME).exists():
        raise UserError(f"{out} holds cuts that `zipssl pseudolabel` did not write", "Give another --out")
    real_rows = reference_rows(corpus)
    rows = _choose_rows(corpus, real_rows, settings.max_hours)
    real_rows = real_rows[:: 1 + len(real_rows) // _SAMPLED_TRANSCRIPTS]
    raw_texts = [corpus.text(row) or "" for row in real_rows.tolist()]
    transcripts = list(map(Normalisation(), raw_texts))

    num_gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % num_gpus) if num_gpus else torch.device("cpu")
    teacher = _open_teacher(settings, device, corpus, rows, raw_texts)
    shards = Shards(out, corpus, rows, teacher)
    num_transcribed = shards.transcribe(int(2 * gpu_batch_s(device) * SAMPLE_RATE) if num_gpus else 0)

    labels, durations_s = list(shards.labels()), corpus.num_samples[rows] / SAMPLE_RATE
    reasons = judge(labels, durations_s, transcripts, settings.filters)
    is_read, real_s = reasons != "unreadable", int(corpus.num_samples[real_rows].sum()) / SAMPLE_RATE
    if not is_read.any():
        raise UserError(f"No audio of {corpus.cuts_path} can be read", "Restore it, or prepare it again")
    num_characters = sum(count_characters(Normalisation()(each.text or "")) for each in labels)
    rate = num_characters / float(durations_s[is_read].sum())
    real_rate = sum(map(count_characters, transcripts)) / real_s if real_s else None
    kept = {labels[index].id: (int(rows[index]), labels[index]) for index in np.flatnonzero(reasons == "")}

    def amount(reason: str) -> Amount:
        return {"cuts": int((reasons == reason).sum()), "hours": float(durations_s[reasons == reason].sum()) / 3600}

    is_mostly_empty = amount("empty")["cuts"] > _COLLAPSED_EMPTY_SHARE * is_read.sum()
    result: PseudolabelResult = {
        "manifest_dir": str(out),
        "teacher": teacher.name,
        "kept": amount(""),
        "dropped": {reason: amount(reason) for reason in REASONS},
        "mean_confidence": float(np.mean([label.confidence for _, label in kept.values()])) if kept else None,
        "characters_per_second": rate,
        "transcribed_characters_per_second": real_rate,
        "collapsed": bool(is_mostly_empty or rate < _COLLAPSED_RATE_SHARE * (real_rate or 0)),
        "shards_transcribed": num_transcribed,
    }
    if result["collapsed"]:
        warn("the teacher writes far less than is said, and a model that is trained on its text will write less still")
    with file_lock(out / ".lock"):
        if kept:
            write_manifests(out, corpus, kept, teacher.name)
        else:
            cuts_path_of(out, "train").unlink(missing_ok=True)  # from a run with other filters
        write_json(out / "pseudolabel.json", {"format_version": 1, **result})
    return result


def _choose_rows(corpus: Corpus, real_rows: IntArray, max_hours: float | None) -> IntArray:
    rows = np.setdiff1d(np.arange(len(corpus)), real_rows)
    if not len(rows):
        raise UserError(f"every cut in {corpus.cuts_path} has a transcript", "Prepare it with untranscribed audio too")
    if max_hours is None:
        return rows
    shuffled = rows[np.argsort(corpus.id_hashes[rows])]
    return np.sort(shuffled[: 1 + np.cumsum(corpus.num_samples[shuffled]).searchsorted(max_hours * 3600 * SAMPLE_RATE)])


def _open_teacher(
    settings: PseudolabelSettings, device: torch.device, corpus: Corpus, rows: IntArray, transcripts: list[str]
) -> Teacher:
    if not is_transformers_model(settings.teacher):
        return CheckpointTeacher(settings, device, transcripts)
    longer = rows[len(rows) // 2 :]  # A language is hard to tell from a short cut.
    readable = (row for row in longer[np.argsort(corpus.id_hashes[longer])].tolist() if is_readable(corpus, row))
    if not (sample := [corpus.load_audio(row) for row in islice(readable, _SAMPLED_CUTS)]):
        raise UserError(f"The audio of {corpus.cuts_path} cannot be read", "Restore it, or prepare it again")
    writes_digits = any(character.isdecimal() for text in map(Normalisation(), transcripts) for character in text)
    return open_huggingface(settings, device, sample, writes_digits)
