"""Real runs on the toy corpus, laid out as `zipssl run` leaves them."""

import math
import shutil

import pytest
from torch import nn

import zipssl
from finetune.decode import COMMAND as DECODE
from finetune.train import COMMAND as FINETUNE
from tests.train.kit import QUIET, flags_for, make_corpus
from zipssl.pretrain.command import COMMAND as PRETRAIN

HEADS = "--use-ctc 1 --use-transducer 1 --use-attention-decoder 1 --attention-decoder-num-layers 1"


@pytest.fixture(scope="package")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("tools") / "project"
    manifests = make_corpus(root, num_train=12, num_dev=3)
    flags = "--batch-duration 12 --regularisers 0 --use-averaged-model 0"
    PRETRAIN.main(flags_for("pretrain", manifests, root / "pretrain", f"{flags} --num-updates 100 --base-lr 0.05"))
    init = f"--init {root}/pretrain/pretrain.pt"
    FINETUNE.main(flags_for("finetune", manifests, root / "finetune", f"{flags} {init} {HEADS} --num-updates 8"))
    DECODE.main(["--checkpoint", root / "finetune/finetune.pt", "--manifest-dir", manifests])
    return root


@pytest.fixture
def copied(project, tmp_path):
    return shutil.copytree(project, tmp_path / "copy")


class FirstNoteTask(zipssl.Task):
    name, metrics, chance_loss = "first-note", ("accuracy",), math.log(4)

    def target(self, cut):
        return "drmf".index(cut.text[0].lower())

    def build_head(self, encoder_dim):
        return nn.Sequential(nn.LayerNorm(encoder_dim), nn.Linear(encoder_dim, 4))

    def losses(self, head, batch):
        logits = head(batch.frames[:, 10])
        loss = nn.functional.cross_entropy(logits, batch.targets, reduction="sum")
        return {"loss": loss, "count": len(logits), "accuracy": (logits.argmax(dim=1) == batch.targets).sum()}


@pytest.fixture(scope="package")
def own_task(project):
    """The folder of a run of a user's own task."""
    paths = {"manifest_dir": project / "manifests", "init": project / "pretrain/pretrain.pt"}
    folder = project.with_name("own")
    zipssl.train(FirstNoteTask(), QUIET.split(), **paths, exp_dir=folder, num_updates=4, batch_duration=6)
    return folder
