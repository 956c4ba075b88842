"""Write a model as a folder fit to publish, with the scores that were measured on these very weights."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from finetune.model_card import ModelCard, Score
from finetune.references import References
from finetune.settings import ModelSource, PublishSettings
from zipssl import hub, published
from zipssl.asr import scoring
from zipssl.asr.config import Head
from zipssl.asr.loading import SavedModel, model_of
from zipssl.asr.onnx.plan import TOKENS_FILE, token_table
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.search.settings import SearchSettings
from zipssl.checkpoint import FORMAT_VERSION
from zipssl.data.corpus import Corpus
from zipssl.errors import UserError
from zipssl.files import PARTIAL_SUFFIX
from zipssl.messages import progress, warn
from zipssl.models.config import EncoderConfig
from zipssl.models.pretrained import SavedEncoder, read_encoder
from zipssl.models.registry import config_to_dict

SherpaTrials = Mapping[Head, Mapping[str, Mapping[str, float]]]  # by head and precision


class Publisher:
    """Making one checks the flags and the folder, and reads the model. `recogniser` is None for a bare encoder."""

    def __init__(self, source: ModelSource, settings: PublishSettings, out: Path, cuts: Path | None) -> None:
        hub.import_library("safetensors")
        if names := published.foreign_files(out):
            raise UserError(
                f"{out} holds {' and '.join(names)}, which publishing did not write, or which was changed since.",
                "Give another --out, or move that away.",
            )
        if not settings.onnx and any(out.glob("*.onnx")):
            warn(f"{out} holds ONNX files from an earlier export, which may be of another model")
        self._settings, self._out, self._cuts = settings, out, cuts
        self._encoder = saved = read_encoder(source.checkpoint, source.icefall.num_heads)
        self.name = saved.name
        has_heads = saved.toolkit == "icefall" or (saved.checkpoint and saved.checkpoint.stage == "finetune")
        needs_heads = settings.onnx or cuts or source.avg > 1
        self.recogniser = model_of(saved, source.avg, source.icefall) if has_heads or needs_heads else None

    def write(self, trials: SherpaTrials | None, onnx_chunks: str | None) -> dict[str, int]:
        """Returns the files' sizes. `trials` are of the ONNX files on the same cuts, streamed in any `onnx_chunks`."""
        model = self.recogniser
        weights, header = _recogniser_content(model) if model else _encoder_content(self._encoder)
        config = model.model.encoder.config if model else self._encoder.config
        scores = [*_decoded_scores(model), *self._measured_scores(model, trials or {}, onnx_chunks)] if model else []
        if model and not scores:
            warn("the model card has no scores. Give --cuts, or run `zipssl decode` on this checkpoint first")
        card = ModelCard(
            self._out.resolve().name,
            model is not None,
            _facts(config, weights, model),
            list(dict.fromkeys(scores)),
            model.record.normalisation.language if model else None,
            self._settings.license,
        )
        header = {"format_version": FORMAT_VERSION, "encoder": config_to_dict(config), **header}
        self._out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".export-", self._out) as name:
            published.write_published(staging := Path(name), weights, header, str(card))
            if model:
                (staging / TOKENS_FILE).write_text(token_table(model.record.tokenizer.symbols), encoding="utf-8")
            sizes = {file.name: file.stat().st_size for file in sorted(staging.iterdir())}
            if published.SUBWORDS_NAME not in sizes:  # an earlier export's would pass for this model's tokens
                (self._out / published.SUBWORDS_NAME).unlink(missing_ok=True)
            for file in sizes:
                os.replace(staging / file, self._out / file)
        return sizes

    def _measured_scores(self, saved: SavedModel, trials: SherpaTrials, onnx_chunks: str | None) -> Iterator[Score]:
        if not self._cuts:
            return
        references = References(Corpus.open(self._cuts), saved.record.normalisation)
        is_seen = not set(saved.record.trained_on).isdisjoint(references.hashes())
        name, count = _set_name(references.name, is_seen), len(references.rows)
        for head in saved.model.heads.names:
            recognizer = Recognizer(saved, SearchSettings(head=head))
            transcripts = recognizer.recognize_all([x] for x in references.clips())
            texts = [transcript.text for transcript in progress(transcripts, f"Scoring the {head} head", count)]
            rates = scoring.score(references.texts, texts)
            chunks = recognizer.chunking and recognizer.chunking.describe(saved.model.encoder.config.input_spec.rate_hz)
            yield Score(name, count, _listed(head, "greedy search", chunks or None), rates["wer"], rates["cer"])
            for precision, trial in trials.get(head, {}).items():
                method = _listed(head, f"{precision} ONNX in sherpa-onnx", onnx_chunks)
                yield Score(name, count, method, trial["wer"], trial["cer"])


def _listed(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _recogniser_content(saved: SavedModel) -> tuple[Mapping[str, Tensor], dict[str, object]]:
    task = replace(saved.record, trained_on=()).to_dict()  # nothing about the training cuts is published
    return saved.model.state_dict(), {"stage": "finetune", "task": task}


def _encoder_content(saved: SavedEncoder) -> tuple[Mapping[str, Tensor], dict[str, object]]:
    weights = {f"encoder.{name}": tensor for name, tensor in saved.state.items()}
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UserError(f"{saved.name} holds weights that are NaN or infinite.", "Use an earlier checkpoint.")
    if checkpoint := saved.checkpoint:
        return weights | saved.head_state, {"stage": checkpoint.stage, "task": checkpoint.task}
    return weights, {"stage": saved.toolkit, "task": {}}


def _decoded_scores(saved: SavedModel) -> Iterator[Score]:
    """Those that `decode` left beside the checkpoint, unless they are of other weights."""
    for path in sorted(saved.results_dir.glob("decode-*.json")):
        with suppress(ValueError, KeyError, TypeError):
            result = json.loads(path.read_bytes())
            if result["weights"] == saved.weights_checksum:
                method = [result["head"], result["decoding_method"].replace("_", " ")]
                if result["lm"]:
                    is_tuned_here = result["lm_tuned_on"] == result["cuts"]
                    method.append("with a language model" + " tuned on this set" * is_tuned_here)
                method += ["with hot words"] * bool(result["hotwords_file"])
                method += [result["streaming"]["description"]] if result["streaming"] else []
                name = _set_name(path.stem.removeprefix("decode-"), bool(result["trained_on"]))
                yield Score(name, result["utterances"], ", ".join(method), result["wer"], result["cer"])


def _set_name(name: str, is_seen: bool) -> str:
    return name + " (overlaps the training data)" * is_seen


def _facts(config: EncoderConfig, weights: Mapping[str, Tensor], saved: SavedModel | None) -> dict[str, str]:
    facts = {
        "Encoder": f"{config.family}, {config.num_layers} layers, {config.frontend} front end",
        "Causal": "yes" if vars(config).get("causal") else "no",
        "Weights": f"{sum(tensor.numel() for tensor in weights.values()):,}",
        "Output": f"{config.output_dim} channels, {1 / config.output_frame_s:g} frames a second",
    }
    if saved:
        tokenizer, rule = saved.record.tokenizer, saved.record.normalisation
        case = "as written" if rule.case == "keep" else f"{rule.case} case"
        facts["Heads"] = ", ".join(saved.model.heads.names)
        facts["Tokens"] = f"{tokenizer.vocab_size:,} {tokenizer.kind_name}"
        facts["Text"] = f"{case}, {'with' if rule.keep_punctuation else 'without'} punctuation"
    return facts
