"""Which steps a command has to run, and what it may replace."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kmeans.codebook import Codebook
from kmeans.extractor import Extractor
from kmeans.labelling import label_split
from kmeans.recipe import Fitting, Sampling, difference
from kmeans.sample import SAMPLE_NAME, Sample, count_frames, draw_sample, frames_within_budget
from kmeans.settings import KmeansSettings
from kmeans.sources import open_extractor
from kmeans.workers import count_workers
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import CODEBOOK_NAME, REPORT_NAME, LabelHeader, lock_labels, remove_labels
from zipssl.errors import UserError
from zipssl.messages import format_bytes, say
from zipssl.paths import SPLITS

_OVERWRITE = "Give another --label-dir to keep both, or --overwrite to replace it"
Recipe = TypeVar("Recipe", Sampling, Fitting)


def dump(settings: KmeansSettings, train: Corpus) -> Sample:
    extractor = open_extractor(settings)
    sampling = _plan_sample(settings, train, extractor)
    with lock_labels(settings.folder):
        return _sample(settings, train, extractor, sampling)


def fit(settings: KmeansSettings) -> Codebook:
    _require(settings.folder / SAMPLE_NAME, "dump")
    with lock_labels(settings.folder):
        sample = Sample.load(settings.folder)
        assert sample
        sampling = _with_flags(sample.sampling, settings, "max_frames")
        if settings.features or settings.teacher or settings.layer is not None:
            sampling = replace(sampling, source=open_extractor(settings, sampling.source).source)
        if different := difference(sample.sampling, sampling):
            raise UserError(f"the sample in {settings.folder} was made {different}", "Run --step dump with these flags")
        fitting = _with_flags(Fitting(sampling, seed=sampling.seed), settings, "num_clusters", "backend", "seed")
        return _kept_codebook(settings, fitting) or _new_codebook(settings, sample, fitting)


def label(settings: KmeansSettings, corpora: dict[str, Corpus]) -> tuple[Codebook, int]:
    """Label with the stored codebook, whichever cuts it was fitted on. Also return how many shards that took."""
    _require(settings.folder / CODEBOOK_NAME, "fit")
    codebook = Codebook.load(settings.folder)
    assert codebook
    stored = codebook.fitting
    extractor = open_extractor(settings, stored.sampling.source)
    sampling = _with_flags(replace(stored.sampling, source=extractor.source), settings, "max_frames")
    wanted = replace(stored, sampling=sampling)
    if different := difference(stored, _with_flags(wanted, settings, "num_clusters", "backend", "seed")):
        raise UserError(
            f"the codebook in {settings.folder} was made {different}",
            "Label with what it was made from, or run every step with --overwrite",
        )
    return codebook, _label(settings, corpora, codebook, extractor)


def run_all(settings: KmeansSettings, corpora: dict[str, Corpus]) -> tuple[Codebook, int]:
    extractor = open_extractor(settings)
    sampling = _plan_sample(settings, corpora["train"], extractor)
    fitting = _with_flags(Fitting(sampling), settings, "num_clusters", "backend", "seed")
    with lock_labels(settings.folder):  # Of several processes the first fits, and the others then find its codebook.
        codebook = _kept_codebook(settings, fitting)
        if codebook is None:
            label_bytes = sum(
                LabelHeader.estimate_bytes(corpus, extractor.rate_hz, fitting.num_clusters)
                for corpus in corpora.values()
            )
            sample = _sample(settings, corpora["train"], extractor, sampling, label_bytes)
            codebook = _new_codebook(settings, sample, fitting)
            del sample
    return codebook, _label(settings, corpora, codebook, extractor)


def _plan_sample(settings: KmeansSettings, train: Corpus, extractor: Extractor) -> Sampling:
    sampling = _with_flags(Sampling(extractor.source, train.fingerprint), settings, "max_frames", "seed")
    everything = count_frames(train, extractor.rate_hz) + len(train)
    affordable = frames_within_budget(settings.memory_budget_mb, extractor.width)
    return replace(sampling, max_frames=min(sampling.max_frames, everything, affordable))


def _sample(
    settings: KmeansSettings, train: Corpus, extractor: Extractor, sampling: Sampling, label_bytes: int = 0
) -> Sample:
    if sample := Sample.load_matching(settings.folder, sampling):
        return sample
    say(f"Dumping up to {sampling.max_frames:,} frames of {sampling.source}, {extractor.width} values each")
    _check_disk(settings.folder, 4 * sampling.max_frames * extractor.width + label_bytes)
    sample = draw_sample(train, extractor, sampling, count_workers(settings.num_workers, extractor.on_gpu))
    sample.save(settings.folder)
    return sample


def _kept_codebook(settings: KmeansSettings, fitting: Fitting) -> Codebook | None:
    """The stored codebook if it is the one wanted, or None if a new one may be fitted."""
    stored = Codebook.load(settings.folder)
    if stored and stored.fitting == fitting:
        return stored
    if stored and not settings.overwrite:
        different = difference(stored.fitting, fitting)
        raise UserError(f"the codebook in {settings.folder} was made {different}", _OVERWRITE)
    if any(LabelHeader.read(settings.folder / split) for split in SPLITS) and not settings.overwrite:
        raise UserError(
            f"{settings.folder} already holds labels without a codebook, such as those that came with a corpus",
            "Pretrain on them as they are, give another --label-dir to keep both, or --overwrite to replace them",
        )
    return None


def _new_codebook(settings: KmeansSettings, sample: Sample, fitting: Fitting) -> Codebook:
    say(f"Fitting {fitting.num_clusters} clusters to {len(sample.frames):,} frames with {fitting.backend}")
    codebook = Codebook.fit(sample, fitting)
    # Only now, so that a fit that fails costs nothing. The old codebook goes last: until then it guards the folder.
    for split in SPLITS:
        _discard(settings.folder, split)
    codebook.save(settings.folder)
    return codebook


def _label(settings: KmeansSettings, corpora: dict[str, Corpus], codebook: Codebook, extractor: Extractor) -> int:
    folder = settings.folder
    identity: dict[str, Any] = {
        "rate_hz": codebook.rate_hz,
        "num_classes": len(codebook.centres),
        "codebook_hash": codebook.hash,
    }
    layouts = {split: LabelHeader.plan(folder / split, corpus, **identity) for split, corpus in corpora.items()}
    with lock_labels(folder):
        stale = [split for split in SPLITS if _is_stale(settings, split, layouts.get(split), codebook)]
        new = [split for split in layouts if LabelHeader.read(folder / split) != layouts[split]]
        if new:
            sizes = (
                LabelHeader.estimate_bytes(corpora[split], codebook.rate_hz, len(codebook.centres)) for split in new
            )
            _check_disk(folder, sum(sizes))
        for split in stale:
            _discard(folder, split)
        for split in new:
            layouts[split].save()
    num_workers = count_workers(settings.num_workers, extractor.on_gpu)
    return sum(label_split(layouts[split], corpora[split], codebook, extractor, num_workers) for split in corpora)


def _is_stale(settings: KmeansSettings, split: str, wanted: LabelHeader | None, codebook: Codebook) -> bool:
    """Whether the split's stored labels have to go, which only --overwrite allows."""
    stored = LabelHeader.read(settings.folder / split)
    if stored is None or (stored.codebook_hash == codebook.hash and wanted in (None, stored)):
        return False
    if not settings.overwrite:
        made = "for other cuts" if stored.codebook_hash == codebook.hash else "with another codebook"
        raise UserError(f"the set of {split} labels in {settings.folder} was made {made}", _OVERWRITE)
    return True


def _discard(folder: Path, split: str) -> None:
    (folder / REPORT_NAME).unlink(missing_ok=True)
    remove_labels(folder / split)


def _with_flags(recipe: Recipe, settings: KmeansSettings, *names: str) -> Recipe:
    return replace(recipe, **{name: value for name in names if (value := getattr(settings, name)) is not None})


def _require(path: Path, step: str) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist yet", f"Run --step {step} first, or leave out --step to run every step")


def _check_disk(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    needed, free = format_bytes(needed_bytes), format_bytes(free_bytes)
    if needed_bytes > free_bytes:
        raise UserError(f"{folder} needs about {needed}, and its disk has {free}", "Free some, or give --label-dir")
    say(f"What is left to write takes about {needed} of the {free} free in {folder}")
