"""The encoder with a linear classifier over the labels, and the masked-prediction loss."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.models.output_layer import aligned_logits
from zipssl.models.registry import build_encoder
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import count_rows


class PretrainModel(EncoderModel):
    def __init__(
        self, config: EncoderConfig, num_classes: int, logit_temp: float = 0.1, penalty_weight: float = 10.0
    ) -> None:
        super().__init__(build_encoder(config))
        self.final_proj = nn.Linear(config.output_dim, num_classes)
        # Without this the loss starts at five times that of guessing, and a short run spends a tenth undoing it.
        for tensor in self.final_proj.parameters():
            tensor.data *= logit_temp
        self.logit_temp, self.penalty_weight = logit_temp, penalty_weight

    def forward(self, batch: Mapping[str, Tensor], regularisation: Regularisation | None) -> dict[str, Tensor]:
        """Sums over the batch, which holds `inputs`, `input_lengths` and `frame_mask` (B, T).

        Its `scored` (N,) are the indices, among the B x T frames, of those in the loss, with their `labels` and
        `weights`. The loader lists them: picking by a mask here would make the host wait for the GPU.
        """
        encoded = self.encoder(
            batch["inputs"],
            batch["input_lengths"],
            frame_mask=batch["frame_mask"],
            channel_mask=batch.get("channel_mask"),
            regularisation=regularisation,
        )
        scored, labels = batch["scored"], batch["labels"]
        rows = encoded.frames.flatten(0, 1).index_select(0, scored)
        rows = functional.pad(rows, (0, 0, 0, count_rows(rows) - len(rows)))
        logits = aligned_logits(self.final_proj, rows)[: len(scored)].float() / self.logit_temp
        # Not `cross_entropy`, which torch's deterministic mode may refuse on a GPU.
        losses = -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
        loss = (losses * batch["weights"]).sum()
        if encoded.feature_penalty is not None:
            owners = scored // encoded.frames.shape[1]
            loss = loss + self.penalty_weight * encoded.feature_penalty.float().index_select(0, owners).sum()
        masked = batch["frame_mask"].flatten().index_select(0, scored)
        logits = logits.detach()
        # Far quicker than argmax on a CPU.
        correct = logits.gather(1, labels[:, None])[:, 0] >= logits.amax(dim=1)
        return {
            "loss": loss,
            "frames": masked.sum(),
            "masked_loss": (losses.detach() * masked).sum(),
            "correct": (correct & masked).sum(),
        }
