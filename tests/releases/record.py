"""`python -m tests.releases.record COMMIT`: write tests/releases/COMMIT/ with that commit's own code.

Run it once for each release, and never change the folder afterwards. It holds:

    corpus/              synthetic tones with transcripts
    data/manifests/      cuts, codebook and labels
    stopped/STAGE/       a run as a kill leaves it, some updates after a checkpoint
    finished/STAGE/      the same run after the release resumed it
    flags.json           what `--help` lists, by command
    commands.json        commands that work in this folder, and the keys of their `--json`
    results.json         what the release printed for `program.py`, training, `decode` and `transcribe`

Periodic checkpoints are stored as `.pt.xz`: with so small a model, the optimiser's buffers are mostly padding.
"""

import gzip
import json
import lzma
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from scripts.checkouts import checked_out, write_tones
from tests.releases.interface import flags_in, keys_in

HERE = Path(__file__).resolve().parent
_ENCODER = (
    "--model tiny --downsampling-factor 2 --num-encoder-layers 1 --encoder-dim 8 --feedforward-dim 8 --num-heads 2 "
    "--cnn-module-kernel 5 --query-head-dim 2 --value-head-dim 2 --pos-head-dim 2 --pos-dim 4"
)
_HEADS = (
    "--use-ctc 1 --use-transducer 1 --use-attention-decoder 1 --attention-decoder-num-layers 1 "
    "--attention-decoder-num-heads 2 --attention-decoder-feedforward-dim 8 --ctc-loss-scale 1"
)
_QUIET = "--batch-duration 4 --precision fp32 --device cpu --num-workers 0 --tensorboard 0"
_KMEANS = "--num-clusters 6 --num-workers 0"
_BRIEFLY = f"--num-updates 2 {_QUIET}"
_STOPS = {"pretrain": 48, "finetune": 296}  # the updates from which the runs are resumed
_FINETUNED = "--checkpoint finished/finetune/finetune.pt"
_RESUMES = {
    "pretrain": f"pretrain --exp-dir stopped/pretrain {_ENCODER} {_QUIET} "
    f"--num-updates 56 --save-every-n {_STOPS['pretrain']} --log-interval 8 --valid-interval 24",
    "finetune": f"finetune --exp-dir stopped/finetune --init finished/pretrain/pretrain.pt {_HEADS} {_QUIET} "
    f"--num-updates 304 --save-every-n {_STOPS['finetune']} --log-interval 38 --valid-interval 152 --base-lr 0.1",
}
_OTHER_COMMANDS = {
    "prepare": "prepare corpus/train --dev corpus/dev --manifest-dir new",
    "check": "check",
    "kmeans": f"kmeans --label-dir new {_KMEANS} --alignments corpus/phones.ctm",
    "plan pretrain": "plan pretrain",
    "plan finetune": "plan finetune --init finished/pretrain/pretrain.pt",
    "decode": f"decode {_FINETUNED}",
    "transcribe": f"transcribe {_FINETUNED} corpus/dev/dev00.flac corpus/dev/dev01.flac",
    "export": f"export {_FINETUNED} --out new",
    "diagnose": "diagnose finished/finetune/finetune.pt --duration 4",
    "diagnose two": f"diagnose stopped/pretrain/checkpoints/update-{_STOPS['pretrain']:09}.pt "
    "finished/pretrain/pretrain.pt --duration 4",
    "report": "report stopped finished --out new.html",
    # `demo` takes minutes, and returns the result of `run`.
    "run": f"run corpus/train --dev corpus/dev --out new --kmeans-flags '{_KMEANS}' "
    f"--pretrain-flags '{_ENCODER} {_BRIEFLY}' --finetune-flags '{_BRIEFLY}'",
}
# Caches, logs that name the host, and a second copy of the weights.
_NOT_KEPT = shutil.ignore_patterns(".*", "sample.npz", "log.txt", "best-valid.pt")


def record(commit, target):
    with checked_out(commit) as release, tempfile.TemporaryDirectory() as name:
        folder, results = Path(name).resolve() / "release", {}

        def zipssl(command, cwd=folder):
            print(f"zipssl {command}", file=sys.stderr)
            return json.loads(release.zipssl(*shlex.split(command), "--json", cwd=cwd))

        write_tones(folder / "corpus", num_train=10, num_dev=2, max_words=3)
        zipssl("prepare corpus/train --dev corpus/dev")
        _make_paths_relative(folder)
        zipssl(f"kmeans {_KMEANS}")
        for stage, command in _RESUMES.items():
            stopped, finished = folder / "stopped" / stage, folder / "finished" / stage
            zipssl(command)
            _keep_checkpoint(stopped, _STOPS[stage])
            (stopped / f"{stage}.pt").unlink()
            shutil.copytree(stopped, finished)
            results[stage] = zipssl(command.replace("stopped/", "finished/"))
            # One finished run is enough to test that repeating its command does nothing.
            _keep_checkpoint(finished, results[stage]["updates"] if stage == "pretrain" else None)
        _make_paths_relative(folder)
        shutil.copytree(folder, target, ignore=_NOT_KEPT)

        for title, command in _OTHER_COMMANDS.items():
            results[title] = zipssl(command, shutil.copytree(target, Path(name) / title))
        commands = {
            title: {"command": command, "keys": keys_in(results[title])}
            for title, command in (_RESUMES | _OTHER_COMMANDS).items()
        }
        names = re.findall(r"^  (\w+) ", release.zipssl("--help", cwd=folder), re.MULTILINE)
        flags = {
            each: flags_in(release.zipssl(*each.split(), "--help", cwd=folder)) for each in [*names, "plan finetune"]
        }
        kept = json.loads(release.python(HERE / "program.py", cwd=folder))
        kept |= {title: results[title] for title in ("pretrain", "finetune", "transcribe")}
        kept["decode"] = {score: results["decode"][score] for score in ("wer", "cer")}
        for path in target.glob("*/*/checkpoints/*.pt"):
            path.with_suffix(".pt.xz").write_bytes(lzma.compress(path.read_bytes()))
            path.unlink()
        (target / "commands.json").write_text(json.dumps(commands, indent=1) + "\n")
        (target / "flags.json").write_text(json.dumps(flags, indent=1) + "\n")
        (target / "results.json").write_text(json.dumps(kept) + "\n")


def _make_paths_relative(folder):
    """Remove the temporary folder from absolute paths. This is the only edit that a release's files get."""
    prefix = f"{folder}/".encode()
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(prefix, b""))
    for path in folder.glob("data/manifests/*.jsonl.gz"):
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(prefix, b""), mtime=0))


def _keep_checkpoint(exp_dir, update):
    for path in exp_dir.glob("checkpoints/update-*.pt"):
        if int(path.stem.removeprefix("update-")) != update:
            path.unlink()


if __name__ == "__main__":
    if len(sys.argv) != 2 or (HERE / sys.argv[1]).exists():
        sys.exit("usage: python -m tests.releases.record COMMIT, for a commit that has no folder here yet")
    record(sys.argv[1], HERE / sys.argv[1])
