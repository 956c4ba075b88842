import argparse
import collections
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

from finetune.train import COMMAND as FINETUNE
from tests.models.helpers import small_encoder
from tests.support import environment
from tests.train.kit import QUIET, make_corpus
from zipssl.checkpoint import Checkpoint, save_checkpoint
from zipssl.errors import UserError
from zipssl.models.init import load_matching_weights
from zipssl.models.pretrained import read_encoder
from zipssl.models.registry import config_to_dict


class Touches:
    """Unpickling this in the usual way creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_k2ssl_file_with_flags_and_objects(reference_state, tmp_path):
    objects = {
        "exp_dir": Path("exp"),
        "args": argparse.Namespace(lr=0.1),
        "best_loss": np.float64(1.5),
        "counts": np.arange(3),
        "totals": collections.defaultdict(float, frames=1.0),
        "env_info": {"torch-version": torch.__version__},
        "extra": Touches(tmp_path / "ran"),
    }
    flags = {"num_heads": "2,2,4,3,2", "encoder_unmasked_dim": "12,12,16,16,12", "do_normalize": True}
    torch.save({"model": reference_state, **flags, **objects}, tmp_path / "epoch-1.pt")
    saved = read_encoder(tmp_path / "epoch-1.pt")

    assert not (tmp_path / "ran").exists()
    assert saved.checkpoint is None
    assert set(saved.head_state) == {"final_proj.weight", "final_proj.bias"}
    expected = {
        "frontend": "waveform",
        "downsampling_factor": (1, 2, 4, 8, 2),
        "num_encoder_layers": (1, 2, 1, 1, 1),
        "encoder_dim": (16, 24, 32, 28, 12),
        "encoder_unmasked_dim": (12, 12, 16, 16, 12),
        "feedforward_dim": (24, 32, 48, 36, 20),
        "cnn_module_kernel": (7, 5, 3, 3, 5),
        "query_head_dim": 8,
        "value_head_dim": 6,
        "do_normalize": True,
    }
    assert expected.items() <= asdict(saved.config).items()


def test_fine_tuning_starts_from_a_k2ssl_file_and_lists_its_tensors(reference_state, tmp_path, capsys):
    torch.save({"model": reference_state, "exp_dir": Path("exp"), "num_heads": "2,2,4,3,2"}, tmp_path / "k2ssl.pt")
    flags = f"--manifest-dir {make_corpus(tmp_path, 3, 1)} --exp-dir {tmp_path}/run --init {tmp_path}/k2ssl.pt {QUIET}"
    FINETUNE.main([*flags.split(), "--num-updates", "1", "--batch-duration", "3", "--output-rate", "50"])
    loaded, _, new = capsys.readouterr().err.partition("; new: ")
    assert "encoder.stacks.*" in loaded and new.startswith("2 tensors: ctc.")
    start = read_encoder(tmp_path / "run/checkpoints/update-000000000.pt")
    torch.testing.assert_close(start.state, read_encoder(tmp_path / "k2ssl.pt").state, rtol=0, atol=0)


def test_a_fine_tuned_k2ssl_file(reference_state, reference_encoder, tmp_path):
    state = {f"encoder.{key}": tensor for key, tensor in reference_state.items()}
    torch.save({"model": state | {"ctc_output.1.bias": torch.zeros(5)}}, tmp_path / "tuned.pt")
    saved = read_encoder(tmp_path / "tuned.pt")
    torch.testing.assert_close(saved.state, dict(reference_encoder.state_dict()))
    assert "ctc_output.1.bias" in saved.head_state


def test_our_own_checkpoint(tmp_path):
    encoder = small_encoder()
    model = torch.nn.ModuleDict({"encoder": encoder, "final_proj": torch.nn.Linear(24, 5)})
    save_checkpoint(
        tmp_path / "ours.pt", Checkpoint("pretrain", model.state_dict(), config_to_dict(encoder.config), {})
    )
    saved = read_encoder(tmp_path / "ours.pt")
    assert saved.config == encoder.config and set(saved.head_state) == {"final_proj.weight", "final_proj.bias"}
    loaded = saved.build()
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), encoder.state_dict())


def test_load_weights_names_what_is_new():
    source, target = small_encoder(), small_encoder(output_downsampling_factor=2)
    state = {name: tensor + 1 for name, tensor in source.state_dict().items()} | {"mask_emb": torch.zeros(3)}
    loaded, new = load_matching_weights(target, state)
    assert new == ["mask_emb", "downsample_output.bias"]
    assert all(torch.equal(target.state_dict()[name], state[name]) for name in loaded)


@pytest.mark.parametrize(
    "content", [[1, 2], torch.zeros(3), {"model": 3}, {"model": {"weight": torch.zeros(2)}}, {"format_version": 1}]
)
def test_other_files_are_refused(content, tmp_path):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(UserError, match=r"other\.pt"):
        read_encoder(tmp_path / "other.pt")


def test_a_missing_tensor_is_named(reference_state, tmp_path):
    torch.save({key: value for key, value in reference_state.items() if key != "mask_emb"}, tmp_path / "part.pt")
    with pytest.raises(UserError, match="mask_emb"):
        read_encoder(tmp_path / "part.pt")


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_loading_does_not_import_the_compiler(frontend, tmp_path):
    encoder = small_encoder(frontend=frontend, first_weights="quick", output_downsampling_factor=2)
    state = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    save_checkpoint(tmp_path / "m.pt", Checkpoint("pretrain", state, config_to_dict(encoder.config), {}))
    code = "import sys, zipssl; zipssl.load_encoder(sys.argv[1]); print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.pt"], env=environment()) == b"False\n"
