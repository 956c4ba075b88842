import pytest


@pytest.fixture(params=["pretrain", "finetune"])
def stage(request):
    return request.param
