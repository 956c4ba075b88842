"""Train a speaker classifier on a pretrained encoder, with a task of your own.

    zipssl demo
    python examples/classify_speakers.py --manifest-dir exp/demo/manifests --init exp/demo/pretrain/pretrain.pt

It takes the shared flags of fine-tuning, such as --world-size 8 and --num-updates 200. Repeat the command to resume.
"""

import argparse
import gzip
import json
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import zipssl


class SpeakerTask(zipssl.Task):
    name = "speakers"
    metrics = ("accuracy",)

    def __init__(self, speakers: list[str]) -> None:
        if len(speakers) < 2:
            raise zipssl.UserError("the train cuts name fewer than two speakers", "Prepare them with a speaker column")
        self.classes = {speaker: index for index, speaker in enumerate(speakers)}
        self.chance_loss = math.log(len(speakers))

    def target(self, cut: zipssl.CutInfo) -> int | None:
        return self.classes.get(cut.speaker or "")  # None leaves out a speaker who is not in train

    def build_head(self, encoder_dim: int) -> nn.Module:
        return nn.Linear(encoder_dim, len(self.classes))

    def losses(self, head: nn.Module, batch: zipssl.EncodedBatch) -> dict[str, Tensor | float]:
        logits = head(batch.frames.sum(dim=1) / batch.lengths[:, None]).float()  # padding is zero
        return {
            "loss": nn.functional.cross_entropy(logits, batch.targets, reduction="sum"),
            "count": len(logits),
            "accuracy": torch.sum(logits.argmax(dim=1) == batch.targets),
        }


def read_speakers(cuts_path: Path) -> list[str]:
    with gzip.open(cuts_path, "rt", encoding="utf-8") as lines:
        supervisions = (each for line in lines for each in json.loads(line)["supervisions"])
        return sorted({each["speaker"] for each in supervisions if each.get("speaker")})


if __name__ == "__main__":  # on several GPUs each rank imports this file
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--manifest-dir", type=Path, default=Path("data/manifests"))
    own, flags = parser.parse_known_args()
    try:
        task = SpeakerTask(read_speakers(own.manifest_dir / "cuts_train.jsonl.gz"))
        # Jitter warps the spectrum, which would disguise the speakers.
        result = zipssl.train(task, flags, manifest_dir=own.manifest_dir, num_updates=200, spectral_jitter=0)
    except (zipssl.UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    if result:  # under torchrun only the first rank has one
        print(json.dumps(result, indent=2))
