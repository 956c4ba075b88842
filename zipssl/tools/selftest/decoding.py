"""Every search, on the model that the fine-tuning check trained."""

from zipssl.asr.loading import load_model
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.scoring import score
from zipssl.asr.search.settings import SearchSettings
from zipssl.data.corpus import Corpus
from zipssl.data.mix_settings import MAIN
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, Figures
from zipssl.tools.selftest.runs import open_trainer, train
from zipssl.tools.selftest.training import learning_run

_SEARCHES = {
    "ctc_greedy": SearchSettings(head="ctc"),
    "ctc_beam": SearchSettings(decoding_method="prefix_beam_search"),
    "transducer_greedy": SearchSettings(head="transducer"),
    "transducer_beam": SearchSettings(decoding_method="modified_beam_search"),
    "attention_rescoring": SearchSettings(decoding_method="attention_rescoring"),
}
_HIGHEST_WER = 40.0  # a healthy machine gives under 15, and guessing about 75


def every_search(context: CheckContext) -> Figures:
    run = learning_run(context, "finetune")
    if not context.joined_ranks.gather(run.exp_dir.final_path.exists())[0]:  # the fine-tuning check was left out
        with open_trainer(context, run) as trainer:
            train(context, trainer)
        context.joined_ranks.barrier()
    if not (context.ranks.is_first or context.shared_folder):
        return {}
    saved, dev = load_model(run.exp_dir.final_path), Corpus.of_split(run.settings.manifest_dirs[MAIN], "dev")
    references = [dev.text(row) or "" for row in range(len(dev))]
    figures = {}
    for name, search in _SEARCHES.items():
        recognizer = Recognizer(saved, search, context.hardware.device)
        heard = [each.text for each in recognizer.recognize_all([dev.load_audio(row)] for row in range(len(dev)))]
        wer = figures[f"{name}_wer"] = score(references, heard)["wer"]
        if wer > _HIGHEST_WER:
            said, wrong = next(pair for pair in zip(references, heard, strict=True) if pair[0] != pair[1])
            raise CheckFailed(f"the search {name} has a WER of {wer:.0f}%: it gives {wrong!r} for {said!r}")
    return figures
