"""`zipssl run`: every stage in turn."""

import shlex

from zipssl.asr.search.settings import SearchSettings
from zipssl.cli import find_command
from zipssl.command import Command
from zipssl.config import parse
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import format_duration, say
from zipssl.tools import stages
from zipssl.tools.lm import check_texts, is_model
from zipssl.tools.pipeline.calls import parse_stage
from zipssl.tools.pipeline.corpus import Prepared, prepare
from zipssl.tools.pipeline.pretraining import pretrain
from zipssl.tools.pipeline.recognisers import Recognisers, label, scores_by_round
from zipssl.tools.pipeline.self_training import STOPS, self_train
from zipssl.tools.pipeline.settings import PipelineSettings, optional, split
from zipssl.tools.stages import StageResult


def run_pipeline(settings: PipelineSettings) -> StageResult:
    _check_flags(settings)
    corpus = prepare(settings)
    if corpus.rounds == 1:  # --layer alone then has no model to apply to
        parse_stage("kmeans", split(settings.kmeans_flags))
    say(find_command("prepare").describe(corpus.summary))
    result: StageResult = {"report": settings.out / "report.html"}
    if settings.teacher:  # before pretraining, so that a teacher that fails costs no time
        result["teacher"] = _ask_teacher(settings, settings.teacher)
    if corpus.rounds:
        result["pretrain"] = pretrain(settings, corpus, result.get("teacher"))
        result["checkpoint"] = result["pretrain"]["checkpoint"]
    if corpus.transcribed_hours or settings.teacher:
        result |= _train_recogniser(settings, corpus, result.get("checkpoint"), result.get("teacher"))
    stages.run_stage("report", [settings.out, "--out", result["report"]])
    return result


def describe_pipeline(result: StageResult) -> str:
    lines = [f"report: {result['report']}"]
    if "finetune" not in result:
        return "\n".join([*lines, f"encoder: {result['checkpoint']}; a recogniser needs transcripts, or --teacher"])
    if rounds := result.get("pretraining_rounds"):
        lines += _describe_rounds(rounds)
    if account := result.get("self_training"):
        lines.append(f"self-training stopped, as {STOPS[account['stopped']]}. On dev:")
        lines += [
            f"  {f'round {number}' if number else 'before'}: CER {each['cer']:.1f}%, WER {each['wer']:.1f}%"
            + f", with {format_duration(each['model_labelled_hours'] * 3600)} model-labelled"
            * bool(each["model_labelled_hours"])
            + " (best)" * (number == account["best_round"])
            for number, each in enumerate(account["rounds"])
        ]
    checkpoint = ["--checkpoint", result["checkpoint"]]
    lines += [
        f"to use it: zipssl transcribe {shlex.join([*checkpoint, *result['search']])} AUDIO",
        f"to ship it: zipssl export {shlex.join(checkpoint)} --out DIR",
    ]
    sets = result.get("sets", {})
    if result.get("lm"):
        lines.append("the scores are with the language model, which an export does not hold")
    if list(sets) == ["dev"]:
        lines += [f"CER {result['cer']:.1f}%", f"WER {result['wer']:.1f}%"]
    else:
        lines += [f"{name}: CER {rates['cer']:.1f}%, WER {rates['wer']:.1f}%" for name, rates in sets.items()]
    return "\n".join(lines if sets else [*lines, "it is not scored, as no held-out cut has a real transcript"])


def _describe_rounds(rounds: list[StageResult]) -> list[str]:
    """An earlier round's model is not returned unasked, since it may have been trained with other flags."""
    lines = ["after each round of pretraining, on dev:"]
    lines += [f"  round {each['round']}: CER {each['cer']:.1f}%, WER {each['wer']:.1f}%" for each in rounds]
    if (best := min(rounds, key=lambda each: each["cer"]))["cer"] < rounds[-1]["cer"]:
        lines.append(f"the last is used; to go on from the best, repeat the command with --rounds {best['round']}")
    return lines


def _check_flags(settings: PipelineSettings) -> None:
    """Those of every stage, now rather than hours into the run."""
    parse_stage("kmeans", split(settings.kmeans_flags) if settings.rounds in (0, 1) else settings.kmeans_words(None))
    parse_stage("kmeans", settings.kmeans_words("pretrain.pt"))
    parse_stage("pretrain", settings.pretrain_words)
    parse_stage("finetune", settings.finetune_words)
    parse_stage("finetune", settings.student_words)
    parse_stage("pseudolabel", [*split(settings.pseudolabel_flags), "--teacher", "teacher.pt", "--out", settings.out])
    search = parse(SearchSettings, settings.search_words(settings.lm or any(settings.lm_text)), "zipssl decode", {})[0]
    if search.hotwords_file:
        TextFile(search.hotwords_file).head()
    if settings.lm_text:
        parse_stage("lm", [*settings.lm_text, *split(settings.lm_flags), "--checkpoint", "model.pt", "--out", "lm"])
        if models := [path for path in settings.lm_text if is_model(path)]:
            raise UserError(f"{models[0]} is a language model, and not text", "Give it as --lm")
        check_texts(settings.lm_text)
    elif search.lm and not is_model(search.lm):
        raise UserError(f"{search.lm} is not a language model", "If it is text, give it as --lm-text")


def _ask_teacher(settings: PipelineSettings, teacher: str) -> StageResult:
    labels = label(settings, "-teacher", teacher, *optional("--language", settings.language))
    if labels["collapsed"] or not labels["kept"]["cuts"]:
        cause = "writes far less than is said" if labels["collapsed"] else "gave no transcript that passes the filters"
        raise UserError(
            f"{teacher} {cause}; its text is in {labels['manifest_dir']}/shards",
            "Delete that folder and give another --teacher or --language, or leave --teacher out",
        )
    return labels


def _train_recogniser(
    settings: PipelineSettings, corpus: Prepared, encoder: str | None, labels: StageResult | None
) -> StageResult:
    recognisers, result = Recognisers(settings, corpus, encoder), StageResult()
    best = recognisers.first(corpus.rounds, labels)
    if len(rounds := scores_by_round(settings, corpus, labels)) > 1:
        result["pretraining_rounds"] = rounds
    if corpus.self_training_rounds:
        best, result["self_training"] = self_train(recognisers, best)
    if scores := best.scores:
        rates = {key: {"wer": each["wer"], "cer": each["cer"]} for key, each in scores["sets"].items()}
        result |= {"wer": scores["wer"], "cer": scores["cer"], "sets": rates, "lm": scores["lm"]}
    return result | {"finetune": best.training, "checkpoint": best.checkpoint, "search": best.search}


COMMAND = Command(PipelineSettings, run_pipeline, describe_pipeline)
