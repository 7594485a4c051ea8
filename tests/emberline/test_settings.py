import re

from emberline.settings import Settings
from tests.support.processes import ROOT


def as_written(default):
    if isinstance(default, bool):
        return f"`{default}`".lower()
    return "" if default in (None, ()) else f"`{default}`"


def test_the_manual_lists_every_setting_with_its_default_and_no_other():
    rows = re.findall(
        r"^\| `([A-Z_]+)` \| ?(`[^`]+`)? \| \S", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert sorted(rows) == sorted(
        (name.upper(), as_written(field.default)) for name, field in Settings.model_fields.items()
    )
