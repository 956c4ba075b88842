"""An outside teacher's speed and errors: `python -m scripts.experiments.outside_teacher LIBRISPEECH_DIR OUT TEACHER`

`zipssl run --teacher` gets five minutes of audio without transcripts, and trains only long enough to export.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from scripts.experiments.corpora import utterances, write_table
from scripts.experiments.runner import children_cpu_s
from zipssl.asr import scoring
from zipssl.asr.text import Normalisation
from zipssl.data.corpus import Corpus
from zipssl.tools.pipeline.settings import PipelineSettings
from zipssl.tools.run import describe_pipeline, run_pipeline
from zipssl.tools.stages import StageResult, run_stage

EVERY = 64
BRIEFLY = "--num-updates 10 --num-workers 0"


def main(librispeech: str, out: str, teacher: str) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    rows, cpu_s = utterances(Path(librispeech, "train"))[::EVERY], {}

    def timed(command: str, words: Sequence[object]) -> StageResult:
        before_s, result = children_cpu_s(), run_stage(command, words)
        cpu_s[command] = children_cpu_s() - before_s
        return result

    table = write_table(Path(out, "audio.csv"), [(path, speaker, "") for path, speaker, _ in rows])
    settings = PipelineSettings(
        source=(table,),
        out=Path(out),
        teacher=teacher,
        kmeans_flags="--num-clusters 50",
        pretrain_flags=BRIEFLY,
        finetune_flags=BRIEFLY,
    )
    with patch("zipssl.tools.stages.run_stage", timed):
        print(describe_pipeline(result := run_pipeline(settings)))
    labels, said = result["teacher"], {path.stem: text for path, _, text in rows}
    corpus, normalise = Corpus.of_split(labels["manifest_dir"], "train"), Normalisation()
    cuts = [corpus.cut(row) for row in range(len(corpus))]
    scores = scoring.score([normalise(said[cut.id]) for cut in cuts], [normalise(cut.text or "") for cut in cuts])
    audio_s = 3600 * sum(each["hours"] for each in (labels["kept"], *labels["dropped"].values()))
    print(f"{len(cuts)} cuts kept: WER {scores['wer']:.1f}%, CER {scores['cer']:.1f}%", flush=True)
    if "pseudolabel" in cpu_s:
        print(f"{audio_s:.0f} s of audio in {cpu_s['pseudolabel']:.0f} s of one core, with loading", flush=True)
    print(run_stage("export", ["--checkpoint", result["checkpoint"], "--out", Path(out, "exported")])["files"])


if __name__ == "__main__":
    main(*sys.argv[1:])
