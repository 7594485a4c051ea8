"""What a user does in the console."""

from pathlib import Path

KEY = "the-key"


def give_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def choose(page, name, data):
    data = data.encode() if isinstance(data, str) else data
    page.locator("#file").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})


def start(page, name, data, template=None):
    """Returns the new batch's card."""
    choose(page, name, data)
    if template:
        page.get_by_label("Template").fill(template)
    page.get_by_role("button", name="Start batch").click()
    return page.locator(f"#{page.locator('.batch:focus').get_attribute('id')}")


def download(card, button):
    with card.page.expect_download() as started:
        card.get_by_role("button", name=button).click()
    return started.value, Path(started.value.path()).read_bytes()
