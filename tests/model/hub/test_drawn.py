import logging

import transformers

import regrow


def test_a_model_that_a_checkpoint_fills_is_not_reported_as_newly_drawn(tmp_path, caplog, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=5, **sizes)).save_pretrained(tmp_path / "encoder")
    (tmp_path / "own.py").write_text(f"""
import regrow, torch, transformers

def make(config):
    model = transformers.AutoModelForSequenceClassification.from_pretrained({str(tmp_path / "encoder")!r})
    return regrow.Task(model, [{{"input_ids": torch.arange(3), "labels": 1}}])
""")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    run = regrow.train({"task": f"{tmp_path}/own.py:make", "out": tmp_path / "run"})["out"]
    assert "newly initialized" in caplog.text
    caplog.clear()
    regrow.load(run, trust_code=True)
    assert "newly initialized" not in caplog.text
