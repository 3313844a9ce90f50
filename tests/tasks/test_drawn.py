import logging

import transformers
from squad_cases import tiny_model

from regrow.tasks.drawn import without_load_report


def test_a_head_that_a_checkpoint_will_replace_is_not_reported_as_new(tmp_path, caplog, monkeypatch):
    tiny_model()[0].bert.save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with without_load_report():
        transformers.BertForQuestionAnswering.from_pretrained(tmp_path)
    assert "newly initialized" not in caplog.text
    transformers.BertForQuestionAnswering.from_pretrained(tmp_path)
    assert "newly initialized" in caplog.text
