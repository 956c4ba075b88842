from tests.support import refusal, succeeding
from zipssl.cli import main


def output_of(*words):
    return succeeding(main, *words).output


def result_of(*words):
    return succeeding(main, *words, "--json").result


def refusal_of(*words):
    return refusal(main, *words)
