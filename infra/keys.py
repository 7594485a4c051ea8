"""The warning of a key that could be guessed, for `deploy`, `doctor` and every start."""

_LEAST_LENGTH = 16


def short_key_warning(keys: list[str]) -> str | None:
    """Names keys by their place, since it is logged."""
    places = [str(place) for place, key in enumerate(keys, 1) if len(key) < _LEAST_LENGTH]
    if not places:
        return None
    advice = "Replace it with the output of `openssl rand -hex 24`."
    if len(keys) == 1:
        return f"SHORT API KEY: it has under {_LEAST_LENGTH} characters, and could be guessed. {advice}"
    return (
        f"SHORT API KEY: commas and line breaks divide it into {len(keys)} keys, any of which lets a caller "
        f"in. Under {_LEAST_LENGTH} characters, and so easy to guess: key {', '.join(places)}. {advice}"
    )
