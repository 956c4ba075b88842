"""A user's task, written against the public API alone: name the first note of a tune."""

import json
import math
import sys
from types import SimpleNamespace

from torch import nn

import zipssl

NOTES = ("do", "re", "mi", "fa")


class FirstNote(zipssl.Task):
    name = "first_note"
    metrics = ("accuracy",)
    chance_loss = math.log(len(NOTES))

    def target(self, cut):
        return NOTES.index(cut.text.split()[0])

    def build_head(self, encoder_dim):
        return nn.Linear(encoder_dim, len(NOTES))

    def logits(self, head, frames):
        return head(frames[:, :25].mean(dim=1))

    def losses(self, head, batch):
        logits = self.logits(head, batch.frames)
        return {
            "loss": nn.functional.cross_entropy(logits, batch.targets, reduction="sum"),
            "count": len(logits),
            "accuracy": (logits.argmax(dim=1) == batch.targets).sum(),
        }


def main(argv, _prog):
    try:
        print(json.dumps(zipssl.train(FirstNote(), argv)))
    except zipssl.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


COMMAND = SimpleNamespace(main=main)  # for tests.train.kit
