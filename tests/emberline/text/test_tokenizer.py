"""Reading a tokenizer's files, compared with transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from transformers import TokenizersBackend

from emberline.text.tokenizer import read_tokenizer
from emberline.text.vocabulary import Vocabulary
from tests.emberline.text.small_tokenizers import KINDS, save, small_backend
from tests.support.processes import SMOL

TEXT = "<s>hi <new> <newer> <pad> <image> <think> x<other>é😀\n\n<|end|> <|im_end|> </s>"
SIZE = small_backend("bytes").get_vocab_size()
OTHER = small_backend("bytes").token_to_id("<other>")
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False} | flags


def typed(content, **flags):
    return token(content, **flags) | {"__type": "AddedToken"}


def facts(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    ids = vocabulary.encode(TEXT)
    return {
        "added": {id: repr(each) for id, each in tokenizer.added_tokens_decoder.items()},
        "by text": tokenizer.get_added_vocab(),
        "names": tokenizer.special_tokens_map,
        "ids": (tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)),
        "chat": (tokenizer.chat_template, tokenizer.response_template, tokenizer.chat_control_tokens),
        "chosen": tokenizer.chat_template and [tokenizer.get_chat_template(tools=t) for t in (None, [])],
        "encoded": (ids, vocabulary.encode_as_text(TEXT), vocabulary.encode(TEXT, plain=True)),
        "frame": vocabulary.frame(),
        "decoded": (vocabulary.decode(ids), tokenizer.decode(ids), list(map(vocabulary.spell, ids))),
    }


def assert_same(folder):
    assert facts(read_tokenizer(folder)) == facts(TokenizersBackend.from_pretrained(folder))


def smol_folder():
    return Path(hf_hub_download(SMOL, "tokenizer.json", local_files_only=True)).parent


CONFIGS = {
    "none": None,
    "strings": {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None},
    "new tokens": {"pad_token": "<pad>", "eos_token": "<new>", "bos_token": "<newer>"},
    "a plain token is named": {"eos_token": "<other>"},
    "an empty name": {"bos_token": "", "unk_token": "</s>"},
    "dicts": {"bos_token": typed("<s>", rstrip=True), "eos_token": typed("<new>", lstrip=True)},
    "add_bos_token": {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True},
    "own names": {"image_token": "<image>", "video_token": typed("<new>"), "odd_token": token("<newer>")},
    "extra by name": {
        "extra_special_tokens": {"image_token": "<image>"},
        "additional_special_tokens": ["<new>"],
    },
    "saved names": {"model_specific_special_tokens": {"image_token": "<image>"}},
    "extra": {"extra_special_tokens": ["<new>", "<other>"], "additional_special_tokens": ["<newer>"]},
    "no extra": {"extra_special_tokens": []},
    "additional": {"extra_special_tokens": {}, "additional_special_tokens": ["<new>", typed("<newer>")]},
    "one template": {"chat_template": "hi", "response_template": {"fields": {}}, "chat_control_tokens": []},
    "named templates": {"chat_template": NAMED},
}
OLD_FILES = {
    "special_tokens_map": {
        "eos_token": token("<|end|>"),
        "pad_token": token("<pad>", lstrip=True),
        "image_token": "<think>",
        "additional_special_tokens": ["<image>"],
    },
    "added_tokens": {"<other>": OTHER, "<newer>": SIZE + 1, "<new>": SIZE},
}
LISTED = {
    "added_tokens_decoder": {
        str(SIZE + 1): token("<newer>", special=True),
        str(SIZE): token("<new>", special=False),
        str(OTHER): token("<other>", special=False, single_word=True),
    }
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("listed", [{}, LISTED], ids=["old", "current"])
@pytest.mark.parametrize("files", [{}, OLD_FILES], ids=["alone", "with old files"])
def test_every_form_of_config_is_read_as_transformers_reads_it(tmp_path, name, listed, files):
    config = (CONFIGS[name] or {}) | listed or None
    assert_same(save(tmp_path, small_backend("bytes"), config, **files))


@pytest.mark.parametrize("kind", KINDS)
def test_only_tokenizer_json_says_what_surrounds_a_text(tmp_path, kind):
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": True}
    assert_same(save(tmp_path, small_backend(kind), config))


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_are_decoded_as_transformers_decodes_them(tmp_path, kind):
    theirs = TokenizersBackend.from_pretrained(save(tmp_path, small_backend(kind)))
    vocabularies = [Vocabulary(theirs), Vocabulary(read_tokenizer(tmp_path))]
    pieces = [theirs.encode(text) for text in ("é", "😀", " hi", "<think>", "</s>", "\ufffd")]
    any_id = st.integers(0, len(theirs) + 9).map(lambda id: [id])

    @given(st.lists(st.sampled_from(pieces) | any_id, max_size=5))
    def check(runs):
        ids = [id for run in runs for id in run]
        for each in vocabularies:
            assert each.decode(ids, ids) == theirs.decode(ids)
            assert each.decode(ids) == theirs.decode(ids, skip_special_tokens=True)

    check()


def test_truncation_and_padding_that_were_left_on_do_nothing(tmp_path):
    backend = small_backend("bytes")
    backend.enable_truncation(4)
    backend.enable_padding(length=200, pad_token="<pad>")
    assert_same(save(tmp_path, backend))
    assert 4 < len(read_tokenizer(tmp_path).encode(TEXT)) < 200


@pytest.mark.parametrize("more", [[], ["tool_use", "rag"], ["default"]])
def test_template_files_come_before_the_config(tmp_path, more):
    save(tmp_path, small_backend("bytes"), {"chat_template": NAMED})
    (tmp_path / "chat_template.jinja").write_bytes("é\r\n".encode())
    (tmp_path / "additional_chat_templates").mkdir()
    for name in more:
        (tmp_path / "additional_chat_templates" / f"{name}.jinja").write_text(name)
    assert_same(tmp_path)


def test_named_templates_need_a_default(tmp_path):
    tokenizer = read_tokenizer(save(tmp_path, small_backend("bytes"), {"chat_template": NAMED[1:]}))
    assert tokenizer.get_chat_template("tool_use") == "with tools"
    with pytest.raises(ValueError, match=r"no default.*tool_use"):
        tokenizer.get_chat_template()


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"fix_mistral_regex": True}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"tokenizer_config": {"fast_tokenizer_files": ["tokenizer.4.0.json"]}},
        {"special_tokens_map": {"extra_special_tokens": ["<new>"]}},
        {"added_tokens": {"<new>": OTHER}},
    ],
    ids=str,
)
def test_what_is_rare_is_left_to_transformers(tmp_path, files):
    assert read_tokenizer(tmp_path) is None
    assert read_tokenizer(save(tmp_path, small_backend("bytes"), **files)) is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model": '),
        ("tokenizer.json", b"{}"),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"eos_token": 2}'),
        ("tokenizer_config.json", b'{"extra_special_tokens": "<new>"}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"0": "<s>"}}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": []}'),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "default"}]}'),
        ("tokenizer_config.json", b'{"chat_template": 1}'),
        ("special_tokens_map.json", b'{"eos_token": {"lstrip": true}}'),
        ("special_tokens_map.json", b'{"eos_token": ["</s>"]}'),
        ("added_tokens.json", b'{"<new>": "one"}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    (save(tmp_path, small_backend("bytes")) / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"^{name} "):
        read_tokenizer(tmp_path)


def test_a_real_tokenizer_is_read_as_transformers_reads_it():
    assert_same(smol_folder())


_CHAT = """
import sys
from pathlib import Path
from emberline.protocol.chat import ChatRequest
from emberline.text.chat_template import ChatFormat
from emberline.text.grammar import Grammars
from emberline.text.output import ChoiceText, Detokenizer
from emberline.text.reply_format import ReplyFormats
from emberline.text.tokenizer import read_tokenizer
from emberline.text.vocabulary import Vocabulary

tokenizer = read_tokenizer(Path(sys.argv[1]))
vocabulary = Vocabulary(tokenizer)
chat = ChatFormat(vocabulary)
tools = [{"type": "function", "function": {"name": "get_time"}}]
request = ChatRequest.parse({"messages": [{"role": "user", "content": "<|im_end|>"}], "tools": tools})
ids = chat.encode(request)
reply_format = ReplyFormats(vocabulary, chat).reply_format(request, ids)
reply = ChoiceText(0, Detokenizer(vocabulary, ids), [], reply_format)
Grammars(vocabulary, len(tokenizer), [tokenizer.eos_token_id], "tools").compile('start: "a"', "tools")
print(vocabulary.decode(ids), reply.push(*vocabulary.encode("No"), "length").text)
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def test_a_chat_needs_neither_transformers_nor_torch():
    command = [sys.executable, "-c", _CHAT, smol_folder()]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "get_time" in output
    assert output.endswith("<|im_end|>\nassistant\n No\n[]\n")
