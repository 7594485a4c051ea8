"""Reads a checkpoint's tokenizer with `tokenizers` alone, since importing transformers takes seconds."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

Json = dict[str, Any]
Token = str | AddedToken
Templates = str | dict[str, str] | None

_CONFIG, _OLD_NAMES, _OLD_ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# With any of these set, transformers does not tokenize as tokenizer.json says.
_UNUSUAL = (
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "post_processor",
    "split_special_tokens",
    "tokenizer_padding",
)


@dataclass(eq=False)
class FileTokenizer:
    """The part of transformers' `TokenizersBackend` that we use, under the same names."""

    backend_tokenizer: Tokenizer
    special_tokens_map: dict[str, str]
    chat_template: Templates
    response_template: Json | None
    chat_control_tokens: list[str] | None

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @property
    def bos_token_id(self) -> int | None:
        return self._id_of("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._id_of("eos_token")

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: id for id, token in sorted(self.added_tokens_decoder.items())}

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_ids_to_tokens(self, id: int) -> str | None:
        return self.backend_tokenizer.id_to_token(id)

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        verbose: bool = False,
    ) -> list[int]:
        """`verbose` turns on a warning of transformers', and does nothing here."""
        backend = self.backend_tokenizer
        if backend.encode_special_tokens != split_special_tokens:
            backend.encode_special_tokens = split_special_tokens
        # As a batch, because that releases the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens)

    def get_chat_template(self, chat_template: str | None = None, tools: list[Any] | None = None) -> str:
        """`chat_template`: a template to use instead of the model's, or the name of one of the model's."""
        named = self.chat_template if isinstance(self.chat_template, dict) else {}
        if chat_template is not None:
            return named.get(chat_template, chat_template)
        if isinstance(self.chat_template, str):
            return self.chat_template
        name = "tool_use" if tools is not None and "tool_use" in named else "default"
        if name not in named:
            raise ValueError(f"The model has no default chat template, only these: {sorted(named)}.")
        return named[name]

    def _id_of(self, name: str) -> int | None:
        if (token := self.special_tokens_map.get(name)) is None:
            return None
        id = self.backend_tokenizer.token_to_id(token)  # None only if the token is the empty string
        return self._id_of("unk_token") if id is None and name != "unk_token" else id


def read_tokenizer(folder: Path) -> FileTokenizer | None:
    """What `TokenizersBackend.from_pretrained` makes of the folder, or None if only that can tell.

    As there, `add_bos_token` and `add_eos_token` are ignored: tokenizer.json says what surrounds a text.
    A damaged file raises a `ValueError` that names it.
    """
    config = _read_json(folder / _CONFIG)
    is_old = "added_tokens_decoder" not in config  # that key replaced two files
    old_names = _read_json(folder / _OLD_NAMES) if is_old else {}
    if not (folder / "tokenizer.json").is_file() or _is_unusual(config, old_names):
        return None
    backend = _read_backend(folder / "tokenizer.json")
    defaults = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    backend.no_padding()
    backend.no_truncation()
    with _naming(_OLD_NAMES):
        old_names = {name: _old_entry(name, value) for name, value in old_names.items()}
    with _naming(_CONFIG):
        named, extra = _named_tokens(defaults | config, old_names), _extra_tokens(config)
        added = {int(id): _added(each) for id, each in config.get("added_tokens_decoder", {}).items()}
        templates, response_template, control_tokens = _chat_settings(config)
    if is_old:
        # A token that tokenizer_config.json gives as an object does not count here.
        stated = [old_names.get(name, config.get(name)) for name in _USUAL_NAMES]
        special = {str(token) for token in stated if isinstance(token, Token)}
        special |= {token for token in extra or () if isinstance(token, str)}
        if (found := _old_added_tokens(folder, backend, special)) is None:
            return None
        added = found
    if extra is None:
        with _naming(_CONFIG):
            extra = _tokens(old_names.get(_OLD_EXTRA, config.get(_OLD_EXTRA)))
    _add_tokens(backend, added, list(named.values()), extra)
    names = {name: str(token) for name, token in named.items()}
    return FileTokenizer(
        backend, names, _read_templates(folder) or templates, response_template, control_tokens
    )


def _is_unusual(config: Json, old_names: Json) -> bool:
    return (
        any(config.get(key) for key in _UNUSUAL)
        or any(isinstance(each.get(_OLD_EXTRA), dict) for each in (config, old_names))
        or any(
            not name.endswith("_token") or name.startswith("add_") for name in old_names.keys() - {_OLD_EXTRA}
        )
    )


# Files


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{file} is damaged: {reason}") from error


def _read_json(path: Path) -> Json:
    with _naming(path.name):
        content = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(content, dict):
            raise TypeError("it is not a JSON object")
    return content


def _read_backend(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"{path.name} cannot be read: {error}") from error


def _read_templates(folder: Path) -> Templates:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    templates = {}
    for name, path in paths.items():
        if path.is_file():
            with _naming(path.name):
                templates[name] = path.read_text(encoding="utf-8")
    return templates["default"] if templates.keys() == {"default"} else templates or None


def _chat_settings(config: Json) -> tuple[Templates, Json | None, list[str] | None]:
    templates, control_tokens = config.get("chat_template"), config.get("chat_control_tokens")
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    texts = templates.values() if isinstance(templates, dict) else [templates or ""]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a chat template is not a string")
    if not isinstance(control_tokens, list | None):
        raise TypeError("chat_control_tokens is not a list")
    return templates, config.get("response_template"), control_tokens


# Special and added tokens


def _added(fields: Any) -> AddedToken:
    if not isinstance(fields, dict) or "content" not in fields:
        raise TypeError(f"{fields!r:.80} is not a token")
    return AddedToken(**{name: fields[name] for name in _TOKEN_FIELDS if name in fields})


def _token(value: Any) -> Token:
    return value if isinstance(value, Token) else _added(value)


def _tokens(values: Any) -> list[Token]:
    if not isinstance(values, list | None):
        raise TypeError(f"{values!r:.80} is not a list of tokens")
    return list(map(_token, values or ()))


def _old_entry(name: str, value: Any) -> Token | list[Token] | None:
    """An entry of special_tokens_map.json, where every token is special."""

    def special(each: Any) -> Any:
        return each | {"special": True} if isinstance(each, dict) else each

    if name == _OLD_EXTRA:
        return _tokens(list(map(special, value)) if isinstance(value, list) else value)
    return None if value is None else _token(special(value))


def _named_tokens(config: Json, old_names: Json) -> dict[str, Token]:
    """The tokens that a template knows by name, in the order in which new ones get their ids."""
    others = {name: value for name, value in config.items() if name.endswith("_token")}
    usual = {name: others.pop(name, None) for name in _USUAL_NAMES}
    own = {name: value for name, value in others.items() if isinstance(value, str)}
    if isinstance(config.get(_EXTRA), dict):
        own |= config[_EXTRA]
    typed = {
        name: value
        for name, value in others.items()
        if isinstance(value, dict) and value.get("__type") == "AddedToken"
    }
    old = {name: value for name, value in old_names.items() if name != _OLD_EXTRA}
    named = usual | typed | old | (own or config.get("model_specific_special_tokens") or {})
    return {name: _token(value) for name, value in named.items() if value is not None}


def _extra_tokens(config: Json) -> list[Token] | None:
    """The special tokens that have no name. None leaves them to special_tokens_map.json."""
    key = _OLD_EXTRA if _OLD_EXTRA in config and not config.get(_EXTRA) else _EXTRA
    return None if key not in config or isinstance(config[key], dict) else _tokens(config[key])


def _old_added_tokens(folder: Path, backend: Tokenizer, special: set[str]) -> dict[int, AddedToken] | None:
    """Those of tokenizer.json and added_tokens.json, or None if the two disagree on an id."""
    added, listed = backend.get_added_tokens_decoder(), _read_json(folder / _OLD_ADDED)
    ids = {token.content: id for id, token in added.items()}
    for text, id in listed.items():
        if not isinstance(id, int):
            raise ValueError(f"{_OLD_ADDED} is damaged: the id of {text!r} is not an integer")
        if text not in ids and id not in added:
            added[id] = AddedToken(text, normalized=text not in special, special=text in special)
        elif ids.get(text) != id:
            return None
    return added


def _add_tokens(
    backend: Tokenizer, added: dict[int, AddedToken], named: list[Token], extra: list[Token]
) -> None:
    """Adding a token that the backend has already sets its flags, and keeps its id."""
    tokens = [added[id] for id in sorted(added)]
    known = {token.content for token in [*tokens, *backend.get_added_tokens_decoder().values()]}
    for token in dict.fromkeys(each for each in [*named, *extra] if str(each) not in known):
        tokens.append(AddedToken(token, special=True) if isinstance(token, str) else token)
    always_special = set(map(str, named))
    for each in tokens:
        if each.content in always_special:
            each.special = True
    backend.add_tokens(tokens)
