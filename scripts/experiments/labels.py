"""The PNMI of each kind of labels, with the shipped command.

python -m scripts.experiments.labels LIBRISPEECH_DIR --teacher exp/pretrain/pretrain.pt --layers 2,3,4

The corpus is a folder with train/, dev/ and dev-phones.ctm. Codebooks are fitted on train. Features were chosen on
every other aligned speaker ("tuning"), and the rest ("held out") only confirm the choice.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kmeans.alignments import read_ctm
from kmeans.command import COMMAND as KMEANS
from kmeans.quality import agreement, count_pairs
from kmeans.settings import KmeansSettings
from manifests.prepare import COMMAND as PREPARE
from manifests.prepare import PrepareSettings
from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore

COLUMNS = ("pnmi", "pnmi_tuning", "pnmi_held_out", "phone_purity", "cluster_purity", "speaker_nmi")


@dataclass(frozen=True)
class LabelQualitySettings:
    """Compare first-round features, or the layers of a teacher, with phone alignments."""

    corpus: Path = option(REQUIRED, "a folder with train/, dev/ and dev-phones.ctm", positional=True)
    teacher: str | None = option(None, "a checkpoint or a Hugging Face model; without it, the first-round features")
    layers: tuple[int, ...] = option((), "the teacher's layers to try (default: the one that ssl.kmeans takes)")
    max_frames: int | None = option(None, "frames to fit on; fewer for a slow teacher", at_least=1)


def run(settings: LabelQualitySettings) -> dict[str, dict[str, float]]:
    ctm = settings.corpus / "dev-phones.ctm"
    cut_ids = read_ctm(ctm).phones
    aligned = tuple(path for path in sorted((settings.corpus / "dev").rglob("*")) if path.stem in cut_ids)
    with TemporaryDirectory() as name:
        fitted, scored = Path(name, "fitted"), Path(name, "scored")
        PREPARE.run(PrepareSettings(source=(settings.corpus / "train",), dev=(aligned[0],), manifest_dir=fitted))
        # Only the aligned cuts need labels, so they make a corpus of their own.
        spare = next((settings.corpus / "train").rglob(f"*{aligned[0].suffix}"))
        PREPARE.run(PrepareSettings(source=aligned, dev=(spare,), manifest_dir=scored, max_cut_duration=60))
        table = {}
        for index, variant in enumerate(_variants(settings)):
            steps = replace(variant, manifest_dir=fitted, label_dir=Path(name, str(index)))
            KMEANS.run(replace(steps, step="dump", max_frames=settings.max_frames))
            KMEANS.run(replace(steps, step="fit"))
            result = KMEANS.run(replace(steps, step="label", manifest_dir=scored))
            assert result
            title = f"layer {result['layer']}" if settings.teacher else result["features"]
            table[title] = _score(Corpus.of_split(scored, "train"), Path(result["label_dir"]), ctm)
    return table


def _variants(settings: LabelQualitySettings) -> list[KmeansSettings]:
    if settings.teacher:
        return [KmeansSettings(teacher=settings.teacher, layer=layer) for layer in settings.layers or [None]]
    return [KmeansSettings(features="mfcc"), KmeansSettings(features="cepstra")]


def _score(corpus: Corpus, label_dir: Path, ctm: Path) -> dict[str, float]:
    alignments, store = read_ctm(ctm), LabelStore.open(label_dir, "train", corpus)
    rows = alignments.find_rows({"train": corpus})["train"]
    speakers = np.array([int(corpus.cut_id(row).partition("-")[0]) for row in rows])
    # (speaker, phone, cluster)
    counts = np.array([count_pairs(alignments, corpus, store, rows[speakers == each]) for each in np.unique(speakers)])
    return agreement(counts.sum(axis=0)) | {
        "pnmi_tuning": agreement(counts[::2].sum(axis=0))["pnmi"],
        "pnmi_held_out": agreement(counts[1::2].sum(axis=0))["pnmi"],
        "speaker_nmi": agreement(counts.sum(axis=1))["pnmi"],
    }


def describe(table: dict[str, dict[str, float]]) -> str:
    rows = [[title, *(f"{scores[column]:.3f}" for column in COLUMNS)] for title, scores in table.items()]
    return "\n".join("".join(f"{cell:>16}" for cell in row) for row in [["", *COLUMNS], *rows])


COMMAND = Command(LabelQualitySettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
