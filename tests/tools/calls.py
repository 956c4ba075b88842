import io
import json
from contextlib import redirect_stderr, redirect_stdout

import pytest

from zipssl.cli import main


def output_of(*words):
    with redirect_stdout(io.StringIO()) as output:
        main([str(word) for word in words])
    return output.getvalue()


def result_of(*words):
    return json.loads(output_of(*words, "--json"), parse_constant=pytest.fail)


def refusal_of(*words):
    with redirect_stderr(io.StringIO()) as messages, pytest.raises(SystemExit) as ending:
        output_of(*words)
    assert ending.value.code == 2
    return messages.getvalue()
