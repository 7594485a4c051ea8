"""Small tokenizers of the kinds that real models have, and their files."""

import json
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

KINDS = ["bytes", "metaspace", "prepend"]  # as Qwen's, Mistral's and Llama 2's
_MERGES = [("h", "i"), ("<", "|"), ("|", ">")]


def small_backend(kind):
    return Tokenizer.from_str(_definition(kind))


def save(folder, backend, config=None, **files):
    """`files`: more JSON files, by their stems."""
    backend.save(str(folder / "tokenizer.json"))
    for stem, content in ({"tokenizer_config": config} | files).items():
        if content is not None:
            (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


@cache
def _definition(kind):
    if kind == "bytes":
        pieces, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [*_MERGES, ("Ċ", "Ċ")]
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
        merges = [*_MERGES, ("▁", "hi")]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind != "bytes"))
    if kind == "bytes":
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    if kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(["<s>", "</s>", "<s>>", AddedToken("<|end|>", rstrip=True, normalized=False)])
    plain = ["<tool_call>", "<think>", "</think>", "[user]", "\t\t", "<other>"]
    backend.add_tokens([AddedToken(each, normalized=False) for each in plain])
    if kind != "bytes":
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return backend.to_str()
