"""Runs dump, fit and label: what can be reused from an earlier run, and what may be replaced."""

import re
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from kmeans.alignments import read_ctm
from kmeans.codebook import Codebook
from kmeans.config import DumpConfig, FeatureConfig, FitConfig, difference
from kmeans.dump import SAMPLE_NAME, FeatureSample, SampleHeader, draw_sample, limit_frames
from kmeans.features import FeatureExtractor
from kmeans.labelling import label_split
from kmeans.mfcc import CEPSTRA, MFCC
from kmeans.npz import DamagedNpzError, load_npz, save_npz
from kmeans.quality import agreement, cluster_use, count_pairs
from kmeans.result import KmeansResult
from kmeans.settings import KmeansSettings
from kmeans.workers import count_workers
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.labels.header import (
    CODEBOOK_NAME,
    REPORT_NAME,
    LabelHeader,
    estimate_bytes,
    lock_labels,
    remove_labels,
)
from zipssl.data.labels.store import LabelStore
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.files import strict_json, write_json
from zipssl.messages import format_bytes, format_count, say
from zipssl.paths import SPLITS
from zipssl.processes import set_cpu_kernel_cache

T = TypeVar("T")
Config = TypeVar("Config", DumpConfig, FitConfig)
_REPORT_VERSION = 1
_FIT_FLAGS = ("num_clusters", "backend", "seed")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_OVERWRITE = "Give another --label-dir to keep both, or --overwrite to replace it"


def run_steps(settings: KmeansSettings) -> KmeansResult:
    folder = settings.folder
    if settings.step == "fit":
        return _summarise(folder, _fit_alone(settings))
    corpora = {"train": Corpus.of_split(settings.manifest_dir, "train")}
    if settings.step == "dump":
        return {"label_dir": str(folder), "sample_frames": len(dump(settings, corpora["train"]).frames)}
    dev_path = cuts_path_of(settings.manifest_dir, "dev")
    if dev_path.exists() and TextFile(dev_path).head().strip():
        corpora["dev"] = Corpus.open(dev_path)

    # Read now, so that a fault in the alignments is found before hours of labelling.
    alignments = read_ctm(settings.alignments) if settings.alignments else None
    rows = alignments.find_rows(corpora) if alignments else {}

    codebook, extractor = _load_codebook(settings) if settings.step == "label" else _dump_and_fit(settings, corpora)
    result = _summarise(folder, codebook)
    result["shards_labelled"] = _label(settings, corpora, codebook, extractor)
    stores = {split: LabelStore.open(folder, split, corpus) for split, corpus in corpora.items()}
    result = {**result, **cluster_use("train", corpora["train"], stores["train"])}
    if "dev" in corpora:
        result["dev"] = cluster_use("dev", corpora["dev"], stores["dev"])
    result["counts"] = stores["train"].counts.tolist()
    if alignments:
        joint = np.sum([count_pairs(alignments, corpora[split], stores[split], rows[split]) for split in rows], axis=0)
        if not joint.any():
            raise alignments.file.error(0, "its phones cover no labelled frame", "Check its times, and the cuts' audio")
        result |= cast(KmeansResult, agreement(joint))
        result |= {"aligned_cuts": sum(map(len, rows.values())), "aligned_frames": int(joint.sum())}
    write_json(folder / REPORT_NAME, strict_json(result))
    return result


def open_extractor(settings: KmeansSettings, stored: FeatureConfig | None = None) -> FeatureExtractor:
    """`stored`, from an earlier step's file, supplies the flags that were not given."""
    features, teacher, layer = settings.features or (stored and stored.features), settings.teacher, settings.layer
    if stored and not settings.features:
        teacher = teacher or stored.teacher
        layer = stored.layer if layer is None else layer
    if not teacher:
        return MFCC if features == "mfcc" else CEPSTRA

    # Each worker caches a oneDNN kernel for each shape. Cuts come in order of length, so a small cache is enough.
    set_cpu_kernel_cache(256)
    # These import torch, which MFCC and cepstra do not need.
    from kmeans.huggingface import huggingface_extractor
    from kmeans.teacher import checkpoint_extractor

    path = Path(teacher).expanduser()
    if (path / "config.json").is_file() and (path / "preprocessor_config.json").is_file():
        return huggingface_extractor(str(path.resolve()), layer, settings)
    if _HUB_NAME.fullmatch(teacher) and not path.exists() and path.suffix not in (".pt", ".pth", ".ckpt"):
        return huggingface_extractor(teacher, layer, settings)
    return checkpoint_extractor(path, layer, settings)


def dump(settings: KmeansSettings, train: Corpus) -> FeatureSample:
    extractor = open_extractor(settings)
    with lock_labels(settings.folder):
        return _get_sample(settings, train, extractor, _dump_config(settings, train, extractor))


def _fit_alone(settings: KmeansSettings) -> Codebook:
    sample = _require(settings.folder / SAMPLE_NAME, FeatureSample, "dump")
    wanted = _with_flags(sample.sampling, settings, "max_frames")
    if settings.features or settings.teacher or settings.layer is not None:
        wanted = replace(wanted, source=open_extractor(settings, wanted.source).config)
    if different := difference(sample.sampling, wanted):
        raise UserError(f"the sample in {settings.folder} was made {different}", "Run --step dump with these flags")
    config = _with_flags(FitConfig(wanted, seed=wanted.seed), settings, *_FIT_FLAGS)
    with lock_labels(settings.folder):
        return _reusable_codebook(settings, config) or _fit(settings, sample, config)


def _load_codebook(settings: KmeansSettings) -> tuple[Codebook, FeatureExtractor]:
    """For `--step label`. The codebook may have been fitted on other cuts, but must agree with the flags."""
    codebook = _require(settings.folder / CODEBOOK_NAME, Codebook, "fit")
    stored = codebook.fitting
    extractor = open_extractor(settings, stored.sampling.source)
    sampling = _with_flags(replace(stored.sampling, source=extractor.config), settings, "max_frames")
    if different := difference(stored, _with_flags(replace(stored, sampling=sampling), settings, *_FIT_FLAGS)):
        remedy = "Give the flags that it was made with, or run every step with --overwrite"
        raise UserError(f"the codebook in {settings.folder} was made {different}", remedy)
    return codebook, extractor


def _dump_and_fit(settings: KmeansSettings, corpora: dict[str, Corpus]) -> tuple[Codebook, FeatureExtractor]:
    extractor = open_extractor(settings)
    config = _with_flags(FitConfig(_dump_config(settings, corpora["train"], extractor)), settings, *_FIT_FLAGS)
    with lock_labels(settings.folder):  # Of several processes the first fits, and the others then find its codebook.
        if codebook := _reusable_codebook(settings, config):
            return codebook, extractor
        label_bytes = sum(estimate_bytes(corpus, extractor.rate_hz, config.num_clusters) for corpus in corpora.values())
        sample = _get_sample(settings, corpora["train"], extractor, config.sampling, label_bytes)
        return _fit(settings, sample, config), extractor


def _dump_config(settings: KmeansSettings, train: Corpus, extractor: FeatureExtractor) -> DumpConfig:
    config = _with_flags(DumpConfig(extractor.config, train.fingerprint), settings, "max_frames", "seed")
    return replace(config, max_frames=limit_frames(config.max_frames, train, extractor, settings.memory_budget_mb))


def _get_sample(
    settings: KmeansSettings, train: Corpus, extractor: FeatureExtractor, config: DumpConfig, label_bytes: int = 0
) -> FeatureSample:
    """The stored sample if it is intact and matches, or else a new one."""
    path = settings.folder / SAMPLE_NAME
    with suppress(DamagedNpzError):  # The header comes first, since another sample may exceed the memory budget.
        if (header := load_npz(path, SampleHeader)) and header.sampling == config:
            return _require(path, FeatureSample, "dump")
    say(f"Dumping up to {format_count(config.max_frames, 'frame')} of {config.source}, {extractor.width} values each")
    _check_disk(settings.folder, 4 * config.max_frames * extractor.width + label_bytes)
    sample = draw_sample(train, extractor, config, count_workers(settings.num_workers))
    save_npz(path, sample)
    return sample


def _reusable_codebook(settings: KmeansSettings, config: FitConfig) -> Codebook | None:
    """The stored codebook if it matches, or None if a new one may be fitted."""
    stored = load_npz(settings.folder / CODEBOOK_NAME, Codebook)
    if stored and stored.fitting == config:
        return stored
    if stored and not settings.overwrite:
        raise UserError(f"the codebook in {settings.folder} was made {difference(stored.fitting, config)}", _OVERWRITE)
    if any(LabelHeader.read(settings.folder / split) for split in SPLITS) and not settings.overwrite:
        raise UserError(
            f"{settings.folder} already holds labels without a codebook, such as those that came with a corpus",
            "Pretrain on them as they are, give another --label-dir to keep both, or --overwrite to replace them",
        )
    return None


def _fit(settings: KmeansSettings, sample: FeatureSample, config: FitConfig) -> Codebook:
    say(f"Fitting {config.num_clusters} clusters to {format_count(len(sample.frames), 'frame')} with {config.backend}")
    codebook = Codebook.fit(sample, config)
    # Delete the old labels only after the fit has succeeded, and before their codebook is replaced.
    for split in SPLITS:
        _delete_labels(settings.folder, split)
    save_npz(settings.folder / CODEBOOK_NAME, codebook)
    return codebook


def _label(
    settings: KmeansSettings, corpora: dict[str, Corpus], codebook: Codebook, extractor: FeatureExtractor
) -> int:
    """Return the number of shards that this command labelled."""
    folder = settings.folder
    rate_hz, num_classes, codebook_hash = codebook.rate_hz, len(codebook.centres), codebook.hash()
    headers = {
        split: LabelHeader.plan(folder / split, corpus, rate_hz, num_classes, codebook_hash)
        for split, corpus in corpora.items()
    }
    with lock_labels(folder):
        stale = [split for split in SPLITS if _is_stale(settings, split, headers.get(split), codebook_hash)]
        new = [split for split in headers if LabelHeader.read(folder / split) != headers[split]]
        if new:
            _check_disk(folder, sum(estimate_bytes(corpora[split], rate_hz, num_classes) for split in new))
        for split in stale:
            _delete_labels(folder, split)
        for split in new:
            headers[split].save()
    num_workers = count_workers(settings.num_workers)
    return sum(label_split(headers[split], corpora[split], codebook, extractor, num_workers) for split in corpora)


def _is_stale(settings: KmeansSettings, split: str, wanted: LabelHeader | None, codebook_hash: str) -> bool:
    """Whether the split's stored labels must be deleted. Without --overwrite that is an error."""
    stored = LabelHeader.read(settings.folder / split)
    if stored is None or (stored.codebook_hash == codebook_hash and wanted in (None, stored)):
        return False
    if not settings.overwrite:
        made = "for other cuts" if stored.codebook_hash == codebook_hash else "with another codebook"
        raise UserError(f"the set of {split} labels in {settings.folder} was made {made}", _OVERWRITE)
    return True


def _summarise(folder: Path, codebook: Codebook) -> KmeansResult:
    return {
        "format_version": _REPORT_VERSION,
        "label_dir": str(folder),
        **cast(KmeansResult, asdict(codebook.fitting.sampling.source)),
        "rate_hz": codebook.rate_hz,
        "num_clusters": len(codebook.centres),
        "codebook_hash": codebook.hash(),
    }


def _delete_labels(folder: Path, split: str) -> None:
    (folder / REPORT_NAME).unlink(missing_ok=True)
    remove_labels(folder / split)


def _with_flags(config: Config, settings: KmeansSettings, *names: str) -> Config:
    """`config` with the values of those of the named flags that were given."""
    return replace(config, **{name: value for name in names if (value := getattr(settings, name)) is not None})


def _require(path: Path, cls: type[T], step: str) -> T:
    if (stored := load_npz(path, cls)) is None:
        raise UserError(f"{path} does not exist yet", f"Run --step {step} first, or leave out --step to run every step")
    return stored


def _check_disk(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    needed, free = format_bytes(needed_bytes), format_bytes(free_bytes)
    if needed_bytes > free_bytes:
        raise UserError(f"{folder} needs about {needed}, and its disk has {free}", "Free some, or give --label-dir")
    say(f"Writing about {needed} to {folder}, which has {free} free")
