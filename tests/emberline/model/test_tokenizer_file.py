"""Every path splits text as the model's tokenizer.json does."""

import shutil

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, processors
from transformers import AutoTokenizer

from emberline.text.vocabulary import Vocabulary
from tests.emberline.model.test_loading import edit
from tests.emberline.model.test_wrong_models import EVERY_PATH, make, start
from tests.emberline.model.transformers.test_vision import SMOLVLM, data_url, picture, prompt_for
from tests.support.processes import SMOL

STEPS = "Steps:\n\n1. Mix"


@pytest.mark.parametrize("path", EVERY_PATH)
def test_digits_are_split_off(tmp_path, path):
    saved = shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), folder := make(tmp_path, path))
    assert (
        Vocabulary(start(folder, path).tokenizer).encode(STEPS)
        == Tokenizer.from_file(saved).encode(STEPS).ids
    )


@pytest.mark.parametrize("path", ["lean", "untuned"])
def test_every_stage_is_the_files(tmp_path, path):
    saved, folder = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")), make(tmp_path)
    saved.normalizer = normalizers.Lowercase()
    saved.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    saved.decoder = decoders.Sequence([saved.decoder, decoders.Replace("mix", "stir")])
    saved.add_tokens([AddedToken("<Well>", normalized=True)])
    saved.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", add_bos_token=False)
    vocabulary, ids = Vocabulary(start(folder, path).tokenizer), saved.encode(f"{STEPS} <WELL>").ids
    assert (vocabulary.encode(f"{STEPS} <WELL>"), vocabulary.decode(ids)) == (ids, saved.decode(ids))


def test_text_beside_an_image_is_split_alike():
    tokens, _ = prompt_for(SMOLVLM, AutoTokenizer.from_pretrained(SMOLVLM), STEPS, url=data_url(picture()))
    expected = Tokenizer.from_file(hf_hub_download(SMOLVLM, "tokenizer.json")).encode(STEPS).ids
    start = tokens.index(expected[0])
    assert tokens[start : start + len(expected)] == expected
