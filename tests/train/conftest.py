import pytest

from tests.train.kit import make_corpus


@pytest.fixture(scope="session")
def tunes(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("tunes"))


@pytest.fixture(params=["pretrain", "finetune"])
def stage(request):
    return request.param
