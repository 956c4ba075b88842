from dataclasses import replace

import numpy as np
import pytest

from tests.finetune import tones
from tests.support import refusal, succeeding


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A joint model that knows the language of tones."""
    return tones.save(tones.trained("whole"), tmp_path_factory.mktemp("tones") / "finetune.pt")


@pytest.fixture(scope="session")
def causal_checkpoint(tmp_path_factory):
    """The same, trained in chunks of 160 ms."""
    model = tones.trained("causal")
    model.encoder.config = replace(model.encoder.config, chunk_size=(8, -1))
    return tones.save(model, tmp_path_factory.mktemp("causal") / "finetune.pt")


@pytest.fixture(scope="session")
def texts():
    generator = np.random.default_rng(1)
    return [tones.sentence(generator) for _ in range(20)]


@pytest.fixture(scope="session")
def cuts(tmp_path_factory, texts):
    clips = {f"clip{index:02}": (tones.speak(text)[0], text) for index, text in enumerate(texts)}
    return tones.write_cuts(tmp_path_factory.mktemp("cuts") / "cuts_dev.jsonl", clips)


@pytest.fixture
def result_of():
    return lambda command, *words: succeeding(command.main, *words, "--json").result


@pytest.fixture
def refusal_of():
    return lambda command, *words: refusal(command.main, *words)
