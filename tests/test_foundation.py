"""Settings, checkpoints and the filterbank."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from manifests.prepare import COMMAND as PREPARE
from tests.support import environment
from zipssl.audio.fbank import fbank
from zipssl.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from zipssl.config import flatten
from zipssl.errors import UserError
from zipssl.messages import format_bytes
from zipssl.pretrain.command import COMMAND
from zipssl.tools.run import COMMAND as RUN

CONFIG = '[run]\nnum-epochs = 3\nbase_lr = 0.01\nuse-fp16 = true\nencoder-dim = [8, 16]\nexp-dir = "données"\n'


@pytest.mark.parametrize("spelling", ["--use-fp16 1", "--use-fp16 True", "--use-fp16=True", "--use_fp16"])
def test_booleans_are_read_as_icefall_users_write_them(spelling):
    assert COMMAND.parse(spelling.split(), "")[0].training.use_fp16 is True
    assert COMMAND.parse([*spelling.split(), "--use-fp16", "False"], "")[0].training.use_fp16 is False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_flags_win_over_a_file_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "run.toml").write_text(CONFIG, encoding, newline=newline)
    settings = COMMAND.parse(["--config", str(tmp_path / "run.toml"), "--base-lr", "0.02", "--num-updates", "5"], "")[0]
    training = settings.training
    assert (training.base_lr, training.num_updates, training.num_epochs, training.use_fp16) == (0.02, 5, None, True)
    assert settings.encoder.encoder_dim == (8, 16) and training.exp_dir.name == "données"


def test_a_flipped_byte_never_loads_as_other_weights(tmp_path):
    path, weights = tmp_path / "model.pt", torch.arange(64.0)
    save_checkpoint(path, Checkpoint("pretrain", {"weights": weights}, {}, {}))
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            assert torch.equal(load_checkpoint(path).model["weights"], weights)
        except UserError:
            refused += 1
    assert refused > weights.nbytes // 3


def test_weights_that_are_flagged_as_a_folder_are_refused(tmp_path):
    save_checkpoint(path := tmp_path / "model.pt", Checkpoint("pretrain", {"weights": torch.ones(4)}, {}, {}))
    content = bytearray(path.read_bytes())
    content[content.rfind(b"PK\x01\x02", 0, content.rfind(b"data/0")) + 38] |= 0x10
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        load_checkpoint(path)


def test_a_later_format_is_refused(tmp_path):
    torch.save({"format_version": 99, "model": {}}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="Upgrade zipssl"):
        load_checkpoint(tmp_path / "model.pt")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("num_samples", [400, 16_079, 16_080])
def test_the_filterbank_is_lhotses(num_samples):
    from lhotse import Fbank

    samples = np.random.default_rng(0).normal(0, 0.1, num_samples).astype(np.float32)
    np.testing.assert_allclose(fbank(samples), Fbank().extract(samples, 16000), atol=2e-3)


@pytest.mark.parametrize("value", ["--bpe-model lang_bpe_500/bpe.model", "--use-transducer", "--seed=3", "--a_b c_d"])
def test_flags_for_a_stage_arrive_as_they_were_typed(value):
    settings = RUN.parse(["--finetune_flags", value, "corpus", "--out", "out"], "")[0]
    assert (settings.finetune_flags, settings.seed, settings.source) == (value, None, (Path("corpus"),))


def test_a_bare_boolean_leaves_the_corpus_after_it_alone(tmp_path):
    assert flatten(PREPARE.parse(["--allow-commands", str(tmp_path)], "")[0])["allow_commands"] is True
    with pytest.raises(UserError, match="0 or 1"):
        PREPARE.parse([str(tmp_path), "--allow-commands", "perhaps"], "")


@pytest.mark.parametrize(
    ("count", "text"), [(715, "0.715 kB"), (999_700, "1 MB"), (55_200_000, "55.2 MB"), (999_800_000, "1.0 GB")]
)
def test_sizes_are_written_in_a_fitting_unit(count, text):
    assert format_bytes(count) == text


@pytest.mark.parametrize("asked", ["torch.set_float32_matmul_precision('high')", "matmul.fp32_precision = 'tf32'"])
def test_tf32_is_turned_off_and_on_again_whichever_way_the_user_asked_for_it(asked):
    program = f"""
import torch
from zipssl.devices import without_tf32
conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
{asked}
with without_tf32():
    print(conv.fp32_precision, matmul.fp32_precision)
print(conv.fp32_precision, matmul.fp32_precision)"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["ieee", "ieee", "tf32", "tf32"]
