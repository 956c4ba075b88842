import ast
import itertools
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.finetune.tones import padded
from tests.support import ROOT
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads import pruned_loss
from zipssl.asr.heads.lattice import length_mask, sum_paths, torch_recursion
from zipssl.asr.heads.pruned_loss import Projection, PrunedLoss, Targets, prune_starts
from zipssl.asr.heads.transducer import TransducerHead, choose_recursion
from zipssl.errors import UserError


def close(found, wanted):
    torch.testing.assert_close(found.float(), wanted.float(), atol=1e-4, rtol=1e-4)


def random_targets(shapes, vocab_size, device):
    tokens, token_lengths = padded([torch.randint(1, vocab_size, (count,)).tolist() for _, count in shapes])
    return Targets(tokens.to(device), token_lengths, torch.tensor([frames for frames, _ in shapes]))


def every_path(log_probs, tokens, allowed=lambda frame, position: True):
    """The log-sum over each way of dealing the tokens out to the frames. `log_probs` is (T, U + 1, V)."""
    scores = []
    for frames in itertools.combinations_with_replacement(range(len(log_probs)), len(tokens)):
        arcs = [(frame, position, tokens[position]) for position, frame in enumerate(frames)]
        arcs += [(frame, sum(each <= frame for each in frames), 0) for frame in range(len(log_probs))]
        if all(allowed(frame, position) for frame, position, _ in arcs):
            scores.append(log_probs[tuple(torch.tensor(arcs).T)].sum())
    return torch.stack(scores).logsumexp(0)


@pytest.mark.parametrize("chunk_elements", [1 << 22, 200])
@pytest.mark.parametrize(("prefix", "setting"), [("recipe", (5, 0.25, 0.0)), ("alt", (3, 0.2, 0.1))])
def test_k2s_vectors_are_matched(shared, monkeypatch, prefix, setting, chunk_elements, device):
    monkeypatch.setattr(pruned_loss, "CPU_CHUNK_ELEMENTS", chunk_elements)
    monkeypatch.setattr(pruned_loss, "GPU_CHUNK_ELEMENTS", chunk_elements)
    stored = np.load(shared / "method/vectors/pruned_rnnt.npz")
    arrays = {name.removeprefix(f"{prefix}/"): torch.from_numpy(stored[name]).to(device) for name in stored}
    leaves = {name: arrays[name].requires_grad_() for name in ("am", "lm", "enc", "dec", "out_weight", "out_bias")}
    targets = Targets(arrays["symbols"].long(), *arrays["boundary"][:, 2:].T.long().cpu())
    loss = PrunedLoss(9, *setting)

    # The reference takes its unigram, and its widest range, over the whole batch.
    unigram = leaves["lm"].softmax(2).mean((0, 1)).expand(4, -1)
    scores = loss.smoothed_scores(leaves["am"], leaves["lm"], targets.tokens, unigram)
    simple = sum_paths(*scores, targets.on_device.frame_lengths, targets.on_device.token_lengths)
    widths = loss.widths(targets).max().expand(4)
    starts = prune_starts(simple, targets, widths)
    output = Projection(leaves["out_weight"], leaves["out_bias"])
    pruned = loss.pruned(leaves["enc"], leaves["dec"], targets, starts, widths, output)
    (-simple.log_sum - pruned).sum().backward()

    assert (starts.cpu()[:, :, None] + torch.arange(widths[0])).tolist() == arrays["ranges"].tolist()
    close(-simple.log_sum, arrays["simple_loss"])
    close(simple.symbol_occupancy, arrays["symbol_occupancy"][:, :, :-1])
    close(simple.blank_occupancy, arrays["blank_occupancy"])
    close(-pruned, arrays["pruned_loss"])
    for name, leaf in leaves.items():
        close(leaf.grad, arrays[f"grad_{name}"])
    everything = loss.pruned(leaves["enc"], leaves["dec"], targets, 0 * starts, targets.token_lengths + 1, output)
    close(-everything, arrays["full_loss"])


@pytest.mark.parametrize("prune_range", [2, 3, 99])
def test_losses_and_gradients_equal_a_sum_over_every_path(prune_range, device):
    torch.manual_seed(prune_range)
    shapes = [(5, 4), (4, 0), (1, 0), (1, 3), (2, 10), (6, 2), (3, 6)]
    targets, loss = random_targets(shapes, 5, device), PrunedLoss(5, prune_range, lm_scale=0.0)
    frames, predicted = (torch.randn(len(shapes), size, 5).to(device).requires_grad_() for size in (6, 11))
    output = Projection(torch.randn(5, 5).to(device), torch.randn(5).to(device))
    identity = Projection(torch.eye(5, device=device), torch.zeros(5, device=device))
    simple, widths = loss.simple(frames, predicted, targets, identity, identity), loss.widths(targets)
    starts = prune_starts(simple, targets, widths)
    found = torch.stack([simple.log_sum, loss.pruned(frames, predicted, targets, starts, widths, output)], dim=1)

    wanted, starts = [], starts.cpu()
    for row, (num_frames, num_tokens) in enumerate(shapes):
        summed, tokens = frames[row, :num_frames, None] + predicted[row], targets.tokens[row, :num_tokens].tolist()

        def allowed(frame, position, row=row):
            return prune_range == 99 or 0 <= position - starts[row, frame] < widths[row]

        pruned = every_path(output(summed.tanh()).log_softmax(2), tokens, allowed)
        wanted.append(torch.stack([every_path(summed.log_softmax(2), tokens), pruned]))
    close(found, torch.stack(wanted))
    gradients = [torch.autograd.grad(each.sum(), [frames, predicted]) for each in (found, torch.stack(wanted))]
    for pair in zip(*gradients, strict=True):
        close(*pair)


@pytest.mark.parametrize("seed", range(5))
def test_a_path_always_runs_through_the_ranges(seed, device):
    torch.manual_seed(seed)
    shapes = torch.stack([torch.randint(1, 30, (40,)), torch.randint(60, (40,))], 1).tolist()
    targets = random_targets(shapes, 9, device)
    num_frames, num_tokens = int(targets.frame_lengths.max()), targets.tokens.shape[1]
    symbol, blank = 20 * torch.randn(40, num_tokens, num_frames), 20 * torch.randn(40, num_tokens + 1, num_frames)
    widths = PrunedLoss(9, 2 + seed).widths(targets)
    there = targets.on_device
    paths = sum_paths(symbol.to(device), blank.to(device), there.frame_lengths, there.token_lengths)
    starts = prune_starts(paths, targets, widths).cpu()
    steps = starts.diff() * length_mask(targets.frame_lengths - 1, num_frames - 1)
    assert (starts[:, 0] == 0).all() and (steps >= 0).all() and (steps < widths[:, None]).all()
    assert torch.equal(starts.gather(1, targets.frame_lengths[:, None] - 1)[:, 0] + widths, targets.token_lengths + 1)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_bound_every_tensor_and_change_no_result(monkeypatch, dtype):
    torch.manual_seed(0)
    head = TransducerHead(8, 300, HeadSettings(use_transducer=True, am_scale=0.1, transducer_backend="torch"))
    frames = torch.randn(6, 40, 8, requires_grad=True)
    targets = random_targets([(40, 12), (2, 9), (31, 0)] * 2, 300, "cpu")
    results, largest = [], []
    for chunk_elements in (1 << 22, 40 * 300):
        monkeypatch.setattr(pruned_loss, "CPU_CHUNK_ELEMENTS", chunk_elements)
        with LargestTensor() as watch:
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                losses = torch.stack(head.losses(frames, targets, None))
            results.append([losses, *torch.autograd.grad(losses.sum(), [frames, *head.parameters()])])
        largest.append(watch.elements)
    assert largest[1] <= 1.5 * 40 * 300 < largest[0] / 5
    for whole, chunked in zip(*results, strict=True):
        assert (whole - chunked).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * whole.norm()


def test_without_k2_auto_takes_torch_and_asking_for_k2_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "k2", None)
    assert choose_recursion.__wrapped__("auto") is torch_recursion
    with pytest.raises(UserError, match="k2 does not import"):
        choose_recursion.__wrapped__("k2")


@pytest.mark.parametrize("name", ["chunks", "lattice", "pruned_loss"])
def test_the_loss_keeps_to_what_k2s_python_has(name):
    tree = ast.parse((ROOT / f"zipssl/asr/heads/{name}.py").read_text(), feature_version=(3, 9))
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    foreign = {module for module in modules if module.split(".")[0] not in {*sys.stdlib_module_names, "torch"}}
    assert "__future__" in modules and foreign <= {"zipssl.asr.heads.chunks", "zipssl.asr.heads.lattice"}
