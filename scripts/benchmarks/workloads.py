"""What is timed. Each function sets up one side of a comparison, in that side's own process."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from scripts.benchmarks import peer
from zipssl.audio.rates import FBANK_HOP_SAMPLES, FRAME_RATE_HZ, NUM_MEL_BINS, SAMPLE_RATE
from zipssl.data.masking import span_mask
from zipssl.devices import autocast
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.registry import FAMILIES
from zipssl.models.regularisers import Regularisation
from zipssl.models.zipformer.config import PRESETS
from zipssl.models.zipformer.draws import RandomDraws
from zipssl.models.zipformer.model import Zipformer
from zipssl.optim.build import Optimizer, build_optimizer
from zipssl.optim.flat import FlatParameters
from zipssl.optim.scaled_adam import ScaledAdam
from zipssl.pretrain.model import PretrainModel
from zipssl.processes import tune_for_training
from zipssl.train.hardware import DTYPES

NUM_CLASSES = 500
LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Case:
    """What both sides of a comparison share."""

    device: str
    precision: str
    threads: int
    clock: float
    batch_size: int
    seconds: float = 12
    model: str = "base"

    @property
    def audio_s(self) -> float:
        return self.batch_size * self.seconds

    @property
    def compiles(self) -> bool:
        return self.device == "cuda"

    def autocast(self) -> torch.autocast:
        return autocast(torch.device(self.device), DTYPES[self.precision])


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    run: Callable[[int], object]  # Takes a seed for the random draws.


def our_encoder(case: Case, compiled: bool = False, fast: bool = True) -> Workload:
    tune_for_training()
    encoder = Zipformer(replace(PRESETS[case.model], output_downsampling_factor=2)).to(case.device)
    encoder.fast_path = fast
    flat = FlatParameters({"encoder": list(encoder.named_parameters())})
    frames, lengths = _frames(case)

    def loss(now: Regularisation) -> Tensor:
        output, _ = encoder.run_stacks(frames, lengths, RandomDraws(now, len(frames), frames.device, frames.dtype))
        return output.float().square().sum()

    return Workload(encoder, _backpropagating(loss, encoder, flat, case, fast and (compiled or case.compiles)))


def _backpropagating(
    loss: Callable[[Regularisation], Tensor], encoder: Encoder, flat: FlatParameters, case: Case, compiles: bool
) -> Callable[[int], None]:
    """What a rank does for an update of one micro-batch."""
    if compiles:
        encoder.compile_layers(flat.values, flat.grads, DTYPES[case.precision])

    def run(seed: int, every_rule_fires: bool = False) -> None:
        flat.grads.zero_()
        encoder.weights_changed()
        with case.autocast():
            value = loss(Regularisation(case.clock, seed, every_rule_fires=every_rule_fires))
        value.backward()
        encoder.backward_finished()

    if compiles:
        run(0, every_rule_fires=True)  # so that no rule is compiled in a timed turn
    return run


def peer_encoder(case: Case) -> Workload:
    encoder = peer.build_encoder(PRESETS[case.model], case.clock, case.device).to(case.device)
    frames, lengths = _frames(case)
    frames = frames.detach().transpose(0, 1).contiguous().requires_grad_()

    def run(_: int) -> None:
        encoder.zero_grad()
        with case.autocast():
            output = encoder(frames, lengths)[0]
        output.float().square().sum().backward()

    return Workload(encoder, run)


def our_step(
    case: Case, frontend: str = "fbank", checkpointing: bool = False, family: str = "zipformer", updates: bool = True
) -> Workload:
    """Without `updates`, only the forward and backward passes."""
    tune_for_training()
    config = replace(FAMILIES[family].presets[case.model], frontend=frontend)
    model = PretrainModel(config, NUM_CLASSES).to(case.device)
    model.encoder.activation_checkpointing = checkpointing
    (flat, optimizer), batch = _optimizer(model, case), _batch(case, config)
    backpropagate = _backpropagating(lambda now: model(batch, now)["loss"], model.encoder, flat, case, case.compiles)

    def run(seed: int) -> None:
        backpropagate(seed)
        with torch.profiler.record_function("optimizer"):
            optimizer.step(LEARNING_RATE)

    return Workload(model, run if updates else backpropagate)


def baseline_step(case: Case) -> Workload:
    config = replace(PRESETS[case.model], frontend="waveform")
    model = peer.BaselineModel(config, NUM_CLASSES, case.clock, case.device).to(case.device)
    optimizer, batch = peer.build_optimizer(model, LEARNING_RATE, case.device), _batch(case, config)

    def run(_: int) -> None:
        optimizer.zero_grad()
        with case.autocast():
            loss = model(batch)
        loss.backward()
        optimizer.step()

    return Workload(model, run)


def our_optimizer(case: Case) -> Workload:
    tune_for_training()
    model = PretrainModel(replace(PRESETS[case.model], frontend="waveform"), NUM_CLASSES).to(case.device)
    return _stepping(model, _optimizer(model, case)[1])


def rubik(case: Case, family: str) -> Workload:
    tune_for_training()
    model = PretrainModel(FAMILIES[family].presets[case.model], NUM_CLASSES).to(case.device)
    group = FlatParameters({"all": list(model.named_parameters())}).groups["all"]
    return _stepping(model, build_optimizer("rubik", group, case.compiles, DTYPES[case.precision]))


def _stepping(model: nn.Module, optimizer: Optimizer) -> Workload:
    for parameter in model.parameters():
        assert parameter.grad is not None
        parameter.grad.normal_()
    return Workload(model, lambda _: optimizer.step(LEARNING_RATE))


def peer_optimizer(case: Case) -> Workload:
    model = peer.BaselineModel(PRESETS[case.model], NUM_CLASSES, case.clock, case.device).to(case.device)
    optimizer = peer.build_optimizer(model, LEARNING_RATE, case.device)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return Workload(model, lambda _: optimizer.step())


def _optimizer(model: nn.Module, case: Case) -> tuple[FlatParameters, ScaledAdam]:
    flat = FlatParameters({"all": list(model.named_parameters())})
    return flat, ScaledAdam(flat.groups["all"], case.compiles)


def _frames(case: Case) -> tuple[Tensor, Tensor]:
    """What a front end would give."""
    shape = (case.batch_size, round(case.seconds * FRAME_RATE_HZ), PRESETS[case.model].encoder_dim[0])
    frames = torch.randn(shape, device=case.device, dtype=DTYPES[case.precision], requires_grad=True)
    return frames, torch.full((case.batch_size,), shape[1], device=case.device)


def _batch(case: Case, config: EncoderConfig) -> dict[str, Tensor]:
    """Noise, with half of its frames masked."""
    num_samples, rng = round(case.seconds * SAMPLE_RATE), np.random.default_rng(0)
    if config.frontend == "waveform":
        inputs = 0.1 * torch.randn(case.batch_size, num_samples)
    else:
        inputs = 4 * torch.randn(case.batch_size, num_samples // FBANK_HOP_SAMPLES, NUM_MEL_BINS) - 7
    masks = [span_mask(config.input_spec.frames_of_samples(num_samples), 0.67, 10, rng) for _ in range(case.batch_size)]
    frame_mask = torch.from_numpy(np.stack(masks))
    scored = frame_mask.flatten().nonzero()[:, 0]
    batch = {
        "inputs": inputs,
        "input_lengths": torch.full((case.batch_size,), inputs.shape[1]),
        "frame_mask": frame_mask,
        "scored": scored,
        "labels": torch.randint(NUM_CLASSES, scored.shape),
        "weights": torch.ones(scored.shape),
    }
    return {name: tensor.to(case.device) for name, tensor in batch.items()}
