"""Runs dump, fit and label: what can be reused from an earlier run, and what may be replaced."""

from collections.abc import Mapping, Sequence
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
from kmeans.label_dir import OVERWRITE, LabelDir, check_disk, check_no_imported_labels, replace_codebook
from kmeans.mfcc import CEPSTRA, MFCC
from kmeans.npz import DamagedNpzError, load_npz, save_npz
from kmeans.quality import agreement, cluster_use, count_pairs
from kmeans.result import CorpusLabels, KmeansResult
from kmeans.settings import KmeansSettings
from kmeans.workers import count_workers
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import CODEBOOK_NAME, REPORT_NAME, estimate_bytes, lock_labels
from zipssl.data.labels.store import LabelStore
from zipssl.data.shares import Shared, divide, fingerprint_of, with_shares
from zipssl.errors import UserError
from zipssl.files import strict_json, write_json
from zipssl.messages import format_count, say
from zipssl.processes import set_cpu_kernel_cache

T = TypeVar("T")
Config = TypeVar("Config", DumpConfig, FitConfig)
_REPORT_VERSION = 1
_FIT_FLAGS = ("num_clusters", "backend", "seed")


def run_steps(settings: KmeansSettings) -> KmeansResult:
    folder = _fitting_dir(settings)
    if settings.step == "fit":
        return _summarise(folder, _fit_alone(settings, folder))
    if settings.step == "dump":
        return {"label_dir": str(folder), "sample_frames": len(dump(settings).frames)}
    dirs = {
        name: LabelDir.open(settings.label_dirs[name], manifest_dir, settings.overwrite)
        for name, manifest_dir in settings.manifest_dirs.items()
    }
    corpora = {f"{name}/{split}": corpus for name, each in dirs.items() for split, corpus in each.splits.items()}
    # Read now, so that a fault in the alignments is found before hours of labelling.
    alignments = read_ctm(settings.alignments) if settings.alignments else None
    rows = alignments.find_rows(corpora) if alignments else {}

    codebook, extractor = (
        _load_codebook(settings, folder) if settings.step == "label" else _dump_and_fit(settings, folder, dirs)
    )
    for each in dirs.values():
        each.adopt(codebook, folder)
    reports: dict[str, CorpusLabels] = {}
    stores: dict[str, LabelStore] = {}
    for name, each in dirs.items():
        num_shards = each.label(codebook, extractor, count_workers(settings.num_workers))
        own = {split: LabelStore.open(each.path, split, corpus) for split, corpus in each.splits.items()}
        stores |= {f"{name}/{split}": store for split, store in own.items()}
        reports[name] = _report(each, own, num_shards)
    summary = _summarise(folder, codebook)
    if alignments:
        joint = np.sum([count_pairs(alignments, corpora[key], stores[key], rows[key]) for key in rows], axis=0)
        if not joint.any():
            raise alignments.file.error(0, "its phones cover no labelled frame", "Check its times, and the cuts' audio")
        summary |= cast(KmeansResult, agreement(joint))
        summary |= {"aligned_cuts": sum(map(len, rows.values())), "aligned_frames": int(joint.sum())}
    for name, each in dirs.items():
        write_json(each.path / REPORT_NAME, strict_json({**summary, **reports[name]}))
    result = cast(KmeansResult, {**summary, **next(iter(reports.values()))})
    return result | {"corpora": reports} if len(dirs) > 1 else result


def _fitting_dir(settings: KmeansSettings) -> Path:
    """Where the sample and the codebook are. In a mix, the first label dir that has a codebook lends it to the rest."""
    folders = list(settings.label_dirs.values())
    return next((folder for folder in folders if (folder / CODEBOOK_NAME).exists()), folders[0])


def _report(labelled: LabelDir, stores: Mapping[str, LabelStore], num_shards: int) -> CorpusLabels:
    use = {split: cluster_use(split, corpus, stores[split]) for split, corpus in labelled.splits.items()}
    report: CorpusLabels = {"label_dir": str(labelled.path), "shards_labelled": num_shards, **use["train"]}
    if "dev" in use:
        report["dev"] = use["dev"]
    return report | {"counts": stores["train"].counts.tolist()}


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
    from zipssl.models.teachers import is_transformers_model

    path = Path(teacher).expanduser()
    if is_transformers_model(teacher):
        return huggingface_extractor(str(path.resolve()) if path.exists() else teacher, layer, settings)
    return checkpoint_extractor(path, layer, settings)


def dump(settings: KmeansSettings) -> FeatureSample:
    shared = _shares(settings, {name: Corpus.of_split(path, "train") for name, path in settings.manifest_dirs.items()})
    extractor, folder = open_extractor(settings), _fitting_dir(settings)
    with lock_labels(folder):
        return _get_sample(settings, folder, shared, extractor, _dump_config(settings, shared, extractor))


def _shares(settings: KmeansSettings, train: Mapping[str, Corpus]) -> Shared:
    whole = {name: (corpus, range(len(corpus))) for name, corpus in train.items()}
    return with_shares(divide(whole, settings.mix), settings.mix)


def _fit_alone(settings: KmeansSettings, folder: Path) -> Codebook:
    sample = _require(folder / SAMPLE_NAME, FeatureSample, "dump")
    wanted = _with_flags(sample.sampling, settings, "max_frames")
    if settings.features or settings.teacher or settings.layer is not None:
        wanted = replace(wanted, source=open_extractor(settings, wanted.source).config)
    if different := difference(sample.sampling, wanted):
        raise UserError(f"the sample in {folder} was made {different}", "Run --step dump with these flags")
    config = _with_flags(FitConfig(wanted, seed=wanted.seed), settings, *_FIT_FLAGS)
    with lock_labels(folder):
        return _reusable_codebook(settings, folder, config, ()) or _fit(folder, sample, config)


def _load_codebook(settings: KmeansSettings, folder: Path) -> tuple[Codebook, FeatureExtractor]:
    """For `--step label`. The codebook may have been fitted on other cuts, but must agree with the flags."""
    codebook = _require(folder / CODEBOOK_NAME, Codebook, "fit")
    stored = codebook.fitting
    extractor = open_extractor(settings, stored.sampling.source)
    sampling = _with_flags(replace(stored.sampling, source=extractor.config), settings, "max_frames")
    if different := difference(stored, _with_flags(replace(stored, sampling=sampling), settings, *_FIT_FLAGS)):
        remedy = "Give the flags that it was made with, or run every step with --overwrite"
        raise UserError(f"the codebook in {folder} was made {different}", remedy)
    return codebook, extractor


def _dump_and_fit(
    settings: KmeansSettings, folder: Path, dirs: Mapping[str, LabelDir]
) -> tuple[Codebook, FeatureExtractor]:
    shared = _shares(settings, {name: each.splits["train"] for name, each in dirs.items()})
    extractor = open_extractor(settings)
    config = _with_flags(FitConfig(_dump_config(settings, shared, extractor)), settings, *_FIT_FLAGS)
    with lock_labels(folder):  # Of several processes the first fits, and the others then find its codebook.
        if codebook := _reusable_codebook(settings, folder, config, list(dirs.values())):
            return codebook, extractor
        corpora = (corpus for each in dirs.values() if each.path == folder for corpus in each.splits.values())
        label_bytes = sum(estimate_bytes(corpus, extractor.rate_hz, config.num_clusters) for corpus in corpora)
        sample = _get_sample(settings, folder, shared, extractor, config.sampling, label_bytes)
        return _fit(folder, sample, config), extractor


def _dump_config(settings: KmeansSettings, shared: Shared, extractor: FeatureExtractor) -> DumpConfig:
    config = _with_flags(DumpConfig(extractor.config, fingerprint_of(shared)), settings, "max_frames", "seed")
    return replace(config, max_frames=limit_frames(config.max_frames, shared, extractor, settings.memory_budget_mb))


def _get_sample(
    settings: KmeansSettings,
    folder: Path,
    shared: Shared,
    extractor: FeatureExtractor,
    config: DumpConfig,
    label_bytes: int = 0,
) -> FeatureSample:
    """The stored sample if it is intact and matches, or else a new one."""
    path = folder / SAMPLE_NAME
    with suppress(DamagedNpzError):  # The header comes first, since another sample may exceed the memory budget.
        if (header := load_npz(path, SampleHeader)) and header.sampling == config:
            return _require(path, FeatureSample, "dump")
    say(f"Dumping up to {format_count(config.max_frames, 'frame')} of {config.source}, {extractor.width} values each")
    if len(shared) > 1:
        say("They come from " + ", ".join(f"{portion.name} ({share:.1%})" for portion, share in shared))
    check_disk(folder, 4 * config.max_frames * extractor.width + label_bytes)
    sample = draw_sample(shared, extractor, config, count_workers(settings.num_workers))
    save_npz(path, sample)
    return sample


def _reusable_codebook(
    settings: KmeansSettings, folder: Path, config: FitConfig, dirs: Sequence[LabelDir]
) -> Codebook | None:
    """The stored codebook if it matches, or None if a new one may be fitted."""
    stored = load_npz(folder / CODEBOOK_NAME, Codebook)
    if stored and stored.fitting == config:
        return stored
    if stored and (len(dirs) > 1 or not settings.overwrite) and any(each.is_labelled_with(stored) for each in dirs):
        # The mix has changed, and a new fit would relabel the corpora that it still holds.
        old = stored.fitting.sampling
        max_frames = config.sampling.max_frames if settings.max_frames not in (None, old.max_frames) else old.max_frames
        same_cuts = replace(
            config, sampling=replace(config.sampling, fingerprint=old.fingerprint, max_frames=max_frames)
        )
        if same_cuts == stored.fitting:
            say(f"Keeping the codebook in {folder}, which was fitted on another mix. A new --label-dir gets a new one")
            return stored
        config = same_cuts
    if stored and not settings.overwrite:
        raise UserError(f"the codebook in {folder} was made {difference(stored.fitting, config)}", OVERWRITE)
    check_no_imported_labels(folder, settings.overwrite)
    return None


def _fit(folder: Path, sample: FeatureSample, config: FitConfig) -> Codebook:
    say(f"Fitting {config.num_clusters} clusters to {format_count(len(sample.frames), 'frame')} with {config.backend}")
    codebook = Codebook.fit(sample, config)
    replace_codebook(folder, codebook)
    return codebook


def _summarise(folder: Path, codebook: Codebook) -> KmeansResult:
    return {
        "format_version": _REPORT_VERSION,
        "label_dir": str(folder),
        **cast(KmeansResult, asdict(codebook.fitting.sampling.source)),
        "rate_hz": codebook.rate_hz,
        "num_clusters": len(codebook.centres),
        "codebook_hash": codebook.hash(),
    }


def _with_flags(config: Config, settings: KmeansSettings, *names: str) -> Config:
    """`config` with the values of those of the named flags that were given."""
    return replace(config, **{name: value for name in names if (value := getattr(settings, name)) is not None})


def _require(path: Path, cls: type[T], step: str) -> T:
    if (stored := load_npz(path, cls)) is None:
        raise UserError(f"{path} does not exist yet", f"Run --step {step} first, or leave out --step to run every step")
    return stored
