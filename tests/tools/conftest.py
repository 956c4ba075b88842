"""Real runs on the toy corpus, laid out as `zipssl run` leaves them."""

import shutil

import pytest

from finetune.decode import COMMAND as DECODE
from finetune.train import COMMAND as FINETUNE
from tests.train.kit import flags_for, make_corpus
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
