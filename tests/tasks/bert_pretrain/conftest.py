import pytest
from pretrain_cases import write_corpus


@pytest.fixture
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))
