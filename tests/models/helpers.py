import torch

from zipssl.models.registry import build_encoder
from zipssl.models.zapformer.config import ZapformerConfig
from zipssl.models.zipformer.config import ZipformerConfig

SMALL = {
    "downsampling_factor": (1, 4, 2),
    "num_encoder_layers": (1, 2, 1),
    "encoder_dim": (16, 24, 20),
    "encoder_unmasked_dim": (12, 16, 16),
    "feedforward_dim": (24, 32, 28),
    "num_heads": (2, 3, 2),
    "cnn_module_kernel": (7, 3, 5),
    "query_head_dim": 8,
    "value_head_dim": 6,
    "pos_dim": 12,
    "extractor_dim": 10,
}


def small_encoder(family="zipformer", **changes):
    """No parameter is left at a value, such as zero, that could hide a mistake."""
    torch.manual_seed(0)
    sizes = SMALL | changes
    if family == "zapformer":
        del sizes["encoder_unmasked_dim"]
    encoder = build_encoder(
        ZipformerConfig(**sizes) if family == "zipformer" else ZapformerConfig(residual_dim=20, **sizes)
    )
    with torch.no_grad():
        for parameter in encoder.parameters():
            fan_in = parameter.shape[-1] if parameter.ndim == 2 else 1
            parameter += min(0.1, 3 / fan_in) * torch.randn_like(parameter)  # Keeps a wide layer's gain moderate.
    return encoder


def random_batch(encoder, num_samples):
    """Inputs for utterances of these lengths, with noise as padding. The lengths stay on the host, as in training."""
    generator, device = torch.Generator().manual_seed(1), encoder.mask_emb.device
    lengths = torch.tensor(num_samples)
    if encoder.config.frontend == "waveform":
        return torch.randn(len(lengths), max(num_samples), generator=generator).to(device), lengths
    lengths = (lengths + 80) // 160
    return (4 * torch.randn(len(lengths), int(lengths.max()), 80, generator=generator) - 7).to(device), lengths
