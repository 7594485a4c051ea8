"""Batches, from a file to a download, in Chromium."""

import csv
import io
import json

import pytest
from playwright.sync_api import expect

from tests.handler.console.actions import KEY, choose, download, say, start
from tests.support.batches import jsonl, line, numbered, parse_rows, reply_text, submit, wait
from tests.support.functions import deployed
from tests.support.serving import client_for, serving, settings_for

pytestmark = pytest.mark.slow


def table_of(data):
    assert data.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def test_a_csv_is_previewed_run_and_downloaded_with_no_formulas(page, parrot):
    data = (
        'ID; Text ;Response\r\n007;"Crème; ""brûlée""\r\ntwo";a\r\n008;REFUSE;b\r\n009;=1+1;c\r\n010;-5;d\r\n'
    )
    choose(page, "menu.csv", data.encode("cp1252"))
    expect(page.locator("#file-facts")).to_have_text("4 rows · Windows-1252 · semicolons")
    page.get_by_label("Template").fill("{txt}")
    expect(page.locator("#batch-error")).to_contain_text(
        'no such column. Its columns are "ID", "Text", "Response"'
    )
    expect(page.get_by_role("button", name="Start batch")).to_be_disabled()
    page.get_by_label("Template").fill("Say {text}")
    expect(page.locator("#preview span")).to_have_text(['Say Crème; "brûlée" two', "Say REFUSE", "Say =1+1"])

    card = start(page, "menu.csv", data.encode("cp1252"), "{text}")
    expect(card.locator(".status")).to_have_text("Completed")
    expect(card).to_contain_text("3 of 4 lines answered")
    card.get_by_text("1 failed line").click()
    expect(card.locator(".lines li")).to_have_text("row-2Refused: REFUSE")
    assert table_of(download(card, "Download CSV")[1]) == [
        ["ID", "Text", "Response", "response_2", "finish_reason", "error"],
        ["007", 'Crème; "brûlée"\ntwo', "a", 'Crème; "brûlée"\ntwo', "stop", ""],
        ["008", "REFUSE", "b", "", "", "Refused: REFUSE"],
        ["009", "'=1+1", "c", "'=1+1", "stop", ""],
        ["010", "-5", "d", "-5", "stop", ""],
    ]
    assert [reply_text(row) for row in parse_rows(download(card, "Download JSONL")[1])][1:] == ["=1+1", "-5"]
    assert [row["custom_id"] for row in parse_rows(download(card, "Download failed lines")[1])] == ["row-2"]


def test_progress_is_live_and_cancel_keeps_what_finished_and_retry_runs_the_rest(page, parrot):
    card = start(page, "slow.txt", "one\ntwo\nthree…held\n")
    expect(card).to_contain_text("2 of 3 lines answered")
    expect(card.locator(".status")).to_have_text("In progress")
    assert card.get_by_role("progressbar").evaluate("bar => [bar.value, bar.max]") == [2, 3]
    assert [row[1] for row in table_of(download(card, "Download CSV")[1])] == ["response", "one", "two"]
    page.once("dialog", lambda dialog: dialog.accept())
    card.get_by_role("button", name="Cancel").click()
    expect(card.locator(".status")).to_have_text("Cancelled")
    assert len(parse_rows(download(card, "Download JSONL")[1])) == 2

    parrot.go_on.set()
    card.get_by_role("button", name="Retry failed").click()
    retried = page.locator(".batch").first
    expect(retried).to_contain_text("1 of 1 line answered")
    assert table_of(download(retried, "Download CSV")[1])[1:] == [["three…held", "threeheld", "stop", ""]]


def test_a_dropped_openai_file_goes_as_it_is_and_its_refusal_is_shown(page, url):
    data = jsonl([line("same", "Hello"), line("same", "Again")])
    drop = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], "twice.jsonl"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
    }"""
    page.evaluate(drop, data.decode())
    expect(page.locator("#preview span")).to_have_text(["Hello", "Again"])
    page.get_by_role("button", name="Start batch").click()
    expect(page.locator(".batch:focus .lines")).to_contain_text("Line 2 repeats the 'custom_id' of line 1.")
    client = client_for(url, api_key=KEY)
    assert client.files.content(client.batches.list().data[0].input_file_id).content == data


def test_a_bad_row_past_the_preview_stops_the_start(page):
    choose(page, "late.jsonl", jsonl([{"prompt": "Hi"}] * 5 + [{"other": 1}]))
    page.get_by_role("button", name="Start batch").click()
    expect(page.locator("#batch-error")).to_contain_text('Line 6 has no "prompt"')


def test_starting_again_after_a_lost_reply_makes_no_second_batch(page, url):
    page.route("**/v1/batches", lambda route: (route.fetch(), route.abort()), times=1)
    choose(page, "once.txt", "Hello\n")
    page.get_by_role("button", name="Start batch").click()
    expect(page.locator("#batch-error")).to_have_text("The server cannot be reached.")
    page.get_by_role("button", name="Start batch").click()
    page.locator(".batch:focus").wait_for()
    assert [batch.metadata for batch in client_for(url, api_key=KEY).batches.list()].count(
        {"name": "once.txt"}
    ) == 1


def test_older_batches_follow_in_order(visit, url, parrot):
    client = client_for(url, api_key=KEY)
    wait(client, [submit(client, numbered(1)) for _ in range(11)][-1])
    page = visit(url)
    expect(page.locator(".batch")).to_have_count(10)
    page.get_by_role("button", name="Show older").click()
    expect(page.locator(".batch [data-part=id]")).to_have_text([batch.id for batch in client.batches.list()])


@pytest.mark.parametrize("workers", ["allow", "block"])
def test_a_large_file_goes_up_in_parts_and_comes_down_past_the_redirect_to_s3(visit, aws, parrot, workers):
    texts = [f"{n} " + "é" * 250_000 for n in range(10)]
    with serving(settings_for(api_key=KEY, **aws.settings), parrot) as url:
        page = visit(url, service_workers=workers)
        sizes = []
        page.on(
            "requestfinished",
            lambda sent: "/parts" in sent.url and sizes.append(int(sent.header_value("content-length"))),
        )
        card = start(
            page,
            "large.jsonl",
            "".join(
                json.dumps(line(f"id-{n}", text), ensure_ascii=False) + "\n" for n, text in enumerate(texts)
            ),
        )
        expect(card.locator(".status")).to_have_text("Completed")
        assert len(sizes) == 2
        assert max(sizes) < 4_001_000

        saved, data = download(card, "Download JSONL")
        assert [reply_text(row) for row in parse_rows(data)] == texts
        assert (f"/{aws.bucket}/" in saved.url) == (workers == "allow")
        rows = download(card, "Download CSV")[1].decode().splitlines()[1:]
        assert rows == [f'"id-{n}","{text}","stop",""' for n, text in enumerate(texts)]
        expect(card).to_contain_text("rows have their custom_id")


def test_it_works_under_lambda(visit, aws, url, parrot, tmp_path):
    upstream = {"upstream_url": url, "upstream_api_key": KEY}
    with deployed(tmp_path, api_key=KEY, **upstream, **aws.settings) as function:
        page = visit(function.service.url)
        say(page, "One, …two")
        expect(page.locator(".assistant p")).to_have_text("One,")
        parrot.go_on.set()
        card = start(page, "words.csv", "word\ncafé\n", "Say {word}")
        function.drain(aws)
        expect(card.locator(".status")).to_have_text("Completed")
        assert table_of(download(card, "Download CSV")[1])[1] == ["café", "Say café", "stop", ""]
