"""The modules that follow an embedding model's encoder."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel

from emberline.model.loading import load_model
from emberline.protocol.errors import SetupError
from emberline.settings import Settings
from tests.support.models import TINY, save_tiny

INPUTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13, 14, 15]]
MEAN = ("Pooling", {"pooling_mode": "mean"})
DENSE = ("Dense", {"activation_function": "torch.nn.modules.activation.Tanh"})
WEIGHT, BIAS = torch.linspace(-1, 1, 3 * TINY["hidden_size"]).view(3, -1), torch.tensor([0.1, 0.2, 0.3])


@pytest.fixture
def folder(tmp_path):
    return Path(save_tiny(tmp_path, "bert", kind=AutoModel))


def load(folder, *modules):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind, config in modules:
        (own := folder / kind).mkdir()
        (own / "config.json").write_text(json.dumps(config))
        save_file({"linear.weight": WEIGHT, "linear.bias": BIAS}, own / "model.safetensors")
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": kind})
    (folder / "modules.json").write_text(json.dumps(listed))
    return load_model(Settings(model=str(folder)))


def unit(vector):
    return vector / vector.norm()


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ([("Pooling", {"pooling_mode_cls_token": True})], lambda states: states[0]),
        ([("Pooling", {"pooling_mode_mean_sqrt_len_tokens": True})], lambda s: s.sum(0) / len(s) ** 0.5),
        ([("Pooling", {"pooling_mode": ["lasttoken", "max"]})], lambda s: torch.cat([s[-1], s.amax(0)])),
        ([MEAN, DENSE, ("Normalize", {})], lambda states: unit((WEIGHT @ states.mean(0) + BIAS).tanh())),
        ([MEAN, ("Normalize", {}), DENSE], lambda states: (WEIGHT @ unit(states.mean(0)) + BIAS).tanh()),
    ],
)
def test_modules_apply_in_order_and_see_no_padding(folder, modules, expected):
    model, encoder = load(folder, *modules), AutoModel.from_pretrained(folder)
    for tokens, vector in zip(INPUTS, model.runner.embed(INPUTS), strict=True):
        states = encoder(torch.tensor([tokens])).last_hidden_state[0]
        assert vector == pytest.approx(expected(states).tolist(), abs=1e-4)
        assert model.embedding.size == len(vector)


@pytest.mark.parametrize(
    "module",
    [
        ("Pooling", {"pooling_mode": "weightedmean"}),
        ("Pooling", {"pooling_mode": "mean", "include_prompt": False}),
        ("Dense", {"activation_function": "torch.nn.GELU"}),
        ("LSTM", {}),
    ],
)
def test_a_module_that_is_not_served_stops_the_start(folder, module):
    with pytest.raises(SetupError, match=f"its {module[0]} module"):
        load(folder, module)


def test_a_model_may_ask_for_lower_case_a_length_and_a_prefix(folder):
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true, "max_seq_length": 9}')
    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(options))
    model = load(folder, MEAN)
    assert model.tokenizer.encode("LOUD") == model.tokenizer.encode("loud")
    assert (model.context_length, model.embedding.prefix) == (9, "query: ")
