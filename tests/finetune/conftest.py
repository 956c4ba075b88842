import json

import numpy as np
import pytest

from tests.finetune import tones


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A joint model that knows the language of tones."""
    return tones.save(tones.train(), tmp_path_factory.mktemp("tones") / "finetune.pt")


@pytest.fixture(scope="session")
def texts():
    generator = np.random.default_rng(1)
    return [tones.sentence(generator) for _ in range(20)]


@pytest.fixture(scope="session")
def cuts(tmp_path_factory, texts):
    clips = {f"clip{index:02}": (tones.speak(text)[0], text) for index, text in enumerate(texts)}
    return tones.write_cuts(tmp_path_factory.mktemp("cuts") / "cuts_dev.jsonl", clips)


@pytest.fixture
def result_of(capsys):
    def run(command, *words):
        capsys.readouterr()
        command.main([*words, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal_of(capsys):
    def run(command, *words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command.main(list(words))
        printed = capsys.readouterr()
        assert (stop.value.code, printed.out, printed.err.count("error: ")) == (2, "", 1)
        return printed.err

    return run
