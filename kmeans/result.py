"""What the command reports: the keys of `--json` and `report.json`, and the same as text."""

import math
from typing import TypedDict

from zipssl.messages import format_count


class ClusterUse(TypedDict, total=False):
    cuts: int
    skipped_cuts: int
    frames: int
    clusters_used: int
    entropy_bits: float
    commonest_share: float


class CorpusLabels(ClusterUse, total=False):
    """The keys of `ClusterUse` describe train."""

    label_dir: str
    shards_labelled: int
    dev: ClusterUse
    counts: list[int]  # train frames in each cluster


class KmeansResult(CorpusLabels, total=False):
    """Each step fills in its own keys. In a mix, those of `CorpusLabels` describe the first corpus."""

    corpora: dict[str, CorpusLabels]  # only in a mix
    sample_frames: int  # only from `--step dump`
    format_version: int
    features: str
    weights_hash: str | None
    layer: int | None
    teacher: str | None
    rate_hz: int
    num_clusters: int
    codebook_hash: str
    pnmi: float
    phone_purity: float
    cluster_purity: float
    aligned_cuts: int
    aligned_frames: int


def describe(result: KmeansResult) -> str:
    folder = result["label_dir"]
    if "sample_frames" in result:
        return f"Dumped {format_count(result['sample_frames'], 'frame')} to {folder}. Next: --step fit"
    clusters = result["num_clusters"]
    if "frames" not in result:
        return f"Fitted {clusters} clusters in {folder}. Next: --step label"
    source = f"layer {result['layer']} of {result['teacher']}" if result["teacher"] else result["features"]
    lines = []
    for labels in result.get("corpora", {"": result}).values():
        state = "Labels" if labels["shards_labelled"] else "No shard was left to label. Labels"
        lines.append(f"{state} in {labels['label_dir']}: {clusters} clusters of {source} at {result['rate_hz']} Hz")
        for split, use in (("train", labels), ("dev", labels.get("dev"))):
            if use:
                lines.append(
                    f"{split}: {format_count(use['cuts'], 'cut')}, {format_count(use['frames'], 'frame')}, "
                    f"{format_count(use['clusters_used'], 'cluster')} used, entropy {use['entropy_bits']:.2f} of "
                    f"{math.log2(clusters):.2f} bits, largest cluster {use['commonest_share']:.1%}"
                )
    if "pnmi" in result:
        lines.append(
            f"PNMI {result['pnmi']:.3f}, phone purity {result['phone_purity']:.3f}, cluster purity "
            f"{result['cluster_purity']:.3f}, over {format_count(result['aligned_cuts'], 'aligned cut')}"
        )
    return "\n".join(lines)
