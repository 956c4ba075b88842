"""`python -m ssl.kmeans`: frame labels for pretraining."""

import math
from typing import Any

from kmeans.settings import KmeansSettings
from zipssl.command import Command
from zipssl.files import strict_json, write_json
from zipssl.processes import is_first_process


def run(settings: KmeansSettings) -> dict[str, Any]:
    result = _run_step(settings)
    return result if is_first_process() else {}


def _run_step(settings: KmeansSettings) -> dict[str, Any]:
    from kmeans import report, steps
    from kmeans.alignments import read_ctm
    from kmeans.quality import aligned_rows
    from zipssl.data.corpus import Corpus, cuts_path_of
    from zipssl.data.labels.header import REPORT_NAME
    from zipssl.data.labels.store import LabelStore
    from zipssl.data.text_files import TextFile

    folder = settings.folder
    if settings.step == "fit":
        return report.summarise_codebook(folder, steps.fit(settings))
    corpora = {"train": Corpus.of_split(settings.manifest_dir, "train")}
    if settings.step == "dump":
        return {"label_dir": str(folder), "sample_frames": len(steps.dump(settings, corpora["train"]).frames)}
    dev_path = cuts_path_of(settings.manifest_dir, "dev")
    if dev_path.exists() and TextFile(dev_path).head().strip():
        corpora["dev"] = Corpus.open(dev_path)

    # A fault in the alignments should not come to light only after hours of labelling.
    alignments = read_ctm(settings.alignments) if settings.alignments else None
    rows = aligned_rows(alignments, corpora) if alignments else {}

    codebook, num_shards = (steps.label if settings.step == "label" else steps.run_all)(settings, corpora)
    stores = {split: LabelStore.open(folder, split, corpus) for split, corpus in corpora.items()}
    result = report.summarise_codebook(folder, codebook) | {"shards_labelled": num_shards}
    result |= report.summarise_labels(corpora, stores)
    if alignments:
        result |= report.summarise_agreement(alignments, rows, corpora, stores)
    write_json(folder / REPORT_NAME, strict_json(result))
    return result


def describe(result: dict[str, Any]) -> str:
    folder = result["label_dir"]
    if "sample_frames" in result:
        return f"Dumped {result['sample_frames']:,} frames to {folder}. Next: --step fit"
    clusters = result["num_clusters"]
    if "frames" not in result:
        return f"Fitted {clusters} clusters in {folder}. Next: --step label"
    source = f"layer {result['layer']} of {result['teacher']}" if result["teacher"] else result["features"]
    state = "Labels" if result["shards_labelled"] else "No shard was left to label. Labels"
    lines = [f"{state} in {folder}: {clusters} clusters of {source} at {result['rate_hz']} Hz"]
    for split, use in {"train": result, "dev": result.get("dev")}.items():
        if use:
            lines.append(
                f"{split}: {use['cuts']:,} cuts, {use['frames']:,} frames, {use['clusters_used']} clusters used, "
                f"entropy {use['entropy_bits']:.2f} of {math.log2(clusters):.2f} bits, "
                f"commonest {use['commonest_share']:.1%}"
            )
    if "pnmi" in result:
        lines.append(
            f"PNMI {result['pnmi']:.3f}, phone purity {result['phone_purity']:.3f}, "
            f"cluster purity {result['cluster_purity']:.3f}, over {result['aligned_cuts']:,} aligned cuts"
        )
    return "\n".join(lines)


COMMAND = Command(KmeansSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
