"""Each check fails on a fault of its own, and no failure hides the checks after it."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import environment, refusal, run_module
from tests.train.kit import FORKSERVER, wait_until
from zipssl.cli import main
from zipssl.tools.selftest.checks import CHECKS
from zipssl.tools.selftest.results import CheckOutcome, distinct_devices, merge_outcomes, slowest_loader


def _main(argv, folder, faults):
    os.setsid()
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), stream.fileno())
    for name, arguments in faults.items():
        getattr(importlib.import_module("tests.tools.selftest.faults"), name)(*arguments)
    main(argv)


def start(folder, flags, **faults):
    argv = f"selftest --device cpu --precision fp32 --scratch-dir {folder}/scratch --json {flags}".split()
    process = FORKSERVER.Process(target=_main, args=(argv, folder, faults))
    process.start()
    return process


def selftest(folder, flags, **faults):
    process = start(folder, flags, **faults)
    process.join(300)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    assert process.exitcode in (0, 1), (folder / "stderr").read_text()
    result = json.loads((folder / "stdout").read_text())
    checks = {check["name"]: check for check in result["checks"]}
    assert result["ok"] == (process.exitcode == 0) == (not causes(checks))
    assert not list((folder / "scratch").iterdir())
    return checks


def causes(checks, status="failed"):
    return {name: check["cause"] for name, check in checks.items() if check["status"] == status}


def test_a_sound_machine_passes_every_check(tmp_path):
    checks = selftest(tmp_path, "")
    assert list(checks) == [check.name for check in CHECKS]
    assert causes(checks) == {}
    assert causes(checks, "skipped") == {"all-reduce": "there is one rank"}
    assert checks["out-of-memory"]["figures"]["retries"] >= 1
    speed = checks["speed"]["figures"]
    rates = {part: speed[f"{part}_audio_s_per_s"] for part in ("model", "loader")}
    assert 0 < rates[speed["limited_by"]] == min(rates.values())


@pytest.mark.parametrize(
    ("encoder", "optimizer"), [("zapformer", "rubik"), ("zapformer", "scaled-adam"), ("zipformer", "rubik")]
)
def test_either_encoder_learns_with_either_optimiser(tmp_path, encoder, optimizer):
    checks = selftest(tmp_path, f"--encoder {encoder} --optimizer {optimizer} --checks pretrain")
    assert causes(checks) == {} and checks["pretrain"]["status"] == "passed"


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("versions", "missing_library", "soxr cannot be imported"),
        ("scratch", "lossy_disk", "selftest.pt"),
        ("precision", "coarse_arithmetic", "a convolution in fp32 is off by"),
        ("pretrain", "idle_optimiser", "loss went only from"),
        ("finetune", "idle_optimiser", "loss went only from"),
        ("decode", "frames_in_reverse", "the search ctc_greedy has a WER of"),
        ("resume-pretrain", "forgetful_resume", "the weights are off by"),
        ("resume-finetune", "forgetful_resume", "the weights are off by"),
        ("out-of-memory", "unrecognised_out_of_memory", "can't allocate memory"),
        ("out-of-memory", "forgetful_retry", "the update's gradient is off by"),
        ("speed", "unreadable_flac", "the decoder lost sync"),
    ],
)
def test_a_fault_fails_its_check(tmp_path, name, fault, cause):
    checks = selftest(tmp_path, f"--checks devices,{name} --num-workers 0", **{fault: ()})
    assert list(causes(checks)) == [name] and cause in checks[name]["cause"]
    assert checks["devices"]["status"] == "passed"


def test_every_front_end_and_head_has_its_gradients_compared(tmp_path):
    failed = causes(selftest(tmp_path, "--checks agreement", wrong_fast_path=("gradient",)))
    assert len(failed) == 8 and all("the gradient is off by" in cause for cause in failed.values())


def test_a_wrong_output_fails_only_its_own_front_end_and_head(tmp_path):
    flags = "--checks agreement-fbank-ctc,agreement-waveform-ctc,agreement-waveform-transducer"
    failed = causes(selftest(tmp_path, flags, wrong_fast_path=("output", "waveform", "ctc")))
    assert list(failed) == ["agreement-waveform-ctc"] and "output is off by 0.33" in failed["agreement-waveform-ctc"]


def test_the_slowest_ranks_loader_can_limit_a_run():
    ranks = [{"model_audio_s_per_s": 5000, "loader_audio_s_per_s": rate} for rate in (9000, 2000)]
    assert slowest_loader(ranks) == {"model_audio_s_per_s": 5000, "loader_audio_s_per_s": 4000, "limited_by": "loader"}


@pytest.mark.parametrize(
    ("what", "cause"), [("crash", "was killed by SIGSEGV, at "), ("hang", "timed out after 5 s, at ")]
)
def test_a_crash_or_a_hang_on_one_rank_is_named_and_the_rest_go_on(tmp_path, what, cause):
    flags = "--world-size 2 --checks precision,all-reduce --timeout 5"
    checks = selftest(tmp_path, flags, in_large_products=(what, 1), timeout_only_for=("precision",))
    found = checks["precision"]["cause"]
    assert found.startswith("rank 1: ") and cause in found
    assert found.endswith({"crash": "string_at", "hang": "_sleep_for_ever"}[what])
    assert checks["all-reduce"]["figures"]["gb_per_s"] > 0


def test_an_error_on_one_rank_frees_those_that_wait_for_it(tmp_path):
    checks = selftest(tmp_path, "--world-size 2 --checks pretrain,resume-finetune", error_in_update=(1,))
    assert causes(checks) == {"pretrain": "rank 1: RuntimeError: CUDA error: an illegal memory access was encountered"}
    assert checks["resume-finetune"]["status"] == "passed"


def test_ranks_that_cannot_add_go_on_alone(tmp_path):
    checks = selftest(tmp_path, "--world-size 2 --checks all-reduce,resume-pretrain", garbled_sums=())
    assert causes(checks) == {"all-reduce": "the result is wrong in 1 of 4,000,000 sums"}
    assert checks["resume-pretrain"]["figures"]["each_rank_alone"]


def test_without_its_device_a_rank_skips_what_needs_one(tmp_path):
    checks = selftest(tmp_path, "--world-size 2 --skip versions", broken_device=(0,))
    assert causes(checks) == {"devices": "rank 0: RuntimeError: CUDA error: uncorrectable ECC error encountered"}
    assert checks["scratch"]["status"] == "passed"
    assert set(causes(checks, "skipped").values()) == {"the check `devices` failed"}


def test_two_ranks_on_one_gpu_are_found():
    ranks = [
        CheckOutcome("passed", figures={"type": "cuda", "name": "H100", "host": "a", "uuid": uuid}) for uuid in "xyx"
    ]
    assert merge_outcomes(ranks, distinct_devices) == CheckOutcome("failed", "ranks 0 and 2 are on the same GPU, x")
    assert merge_outcomes(ranks[:2], distinct_devices).figures["devices"] == "2 x H100"


def test_a_missing_gpu_is_reported_in_words():
    flags = ["selftest", "--device", "cuda", "--checks", "devices,precision"]
    done = run_module("zipssl", *flags, check=False, env={"CUDA_VISIBLE_DEVICES": ""})
    devices, precision, tally = done.stdout.splitlines()
    assert done.returncode == 1 and devices.startswith("FAILED") and "Give --device cpu" in devices
    assert precision.startswith("skipped") and tally == "0 passed, 1 failed, 1 skipped, on 1 rank."


def test_a_stop_leaves_no_file_behind(tmp_path):
    process = start(tmp_path, "--checks precision", in_large_products=("hang", 0))
    wait_until(lambda: list(tmp_path.glob("scratch/*/own/worker.log")), "the check has started")
    os.kill(process.pid, signal.SIGTERM)
    process.join(60)
    assert process.exitcode == 2 and "stopped" in (tmp_path / "stderr").read_text()
    assert not list((tmp_path / "scratch").iterdir())


def test_two_torchrun_nodes_without_a_shared_folder_give_one_report(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"]
    command += ["-m", "tests.tools.selftest.faults", json.dumps({"other_numpy": [1]}), "--device", "cpu", "--json"]
    command += ["--checks", "versions,scratch,all-reduce,pretrain,resume", "--scratch-dir", "scratch"]
    nodes = []
    for name in "ab":
        (tmp_path / name).mkdir()
        options = {"env": environment(GLOO_SOCKET_IFNAME="lo"), "cwd": tmp_path / name, "text": True}
        nodes.append(subprocess.Popen(command, stdout=subprocess.PIPE, **options))
    try:
        result = json.loads("".join(node.communicate(timeout=240)[0] for node in nodes))
    finally:
        for node in nodes:
            node.kill()
    checks = {check["name"]: check for check in result["checks"]}
    assert [node.returncode for node in nodes] == [1, 1] and result["world_size"] == 2
    assert list(causes(checks)) == ["versions", "scratch"] and "rank 1: 2.0.0rc1" in checks["versions"]["cause"]
    assert list(causes(checks, "skipped")) == ["resume-pretrain", "resume-finetune"]


def test_an_unknown_check_is_refused():
    assert "out-of-memory" in refusal(main, "selftest", "--checks", "memory")


def test_a_run_that_falls_back_on_the_plain_path_fails(tmp_path):
    checks = selftest(tmp_path, "--checks pretrain", wrong_fast_path=("gradient",))
    assert "every rank takes the slower plain path" in causes(checks)["pretrain"]
