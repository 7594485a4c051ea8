"""Batches that the first release could not end, after an odd `usage`. See tests/fixtures/store-v1."""

import httpx2
import pytest

from tests.support.batches import rows, wait
from tests.support.recorded import HOUR, counts, named, restored

# Each line's `custom_id` is also its prompt.
WEDGED = {
    "float": ["fine", "float", "empty"],
    "negative": ["negative"],
    "string": ["fine", "string"],
    "cancelled": ["negative", "hold"],
    "unfinished": ["float", "hold"],
}


@pytest.fixture
def wedged(tmp_path):
    with restored("wedged", tmp_path) as site:
        yield site


def see_to_the_end(client):
    """Each batch's status and counts, once it is checked that its files agree with them."""
    outcomes = {}
    for name, batch in named(client).items():
        batch = wait(client, batch, seconds=60)
        output, errors = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
        assert sorted(row["custom_id"] for row in output + errors) == sorted(WEDGED[name])
        assert counts(batch)[1:] == (len(output), len(errors))
        # Every real reply has one completion token, and at most three prompt tokens.
        answered = sum("choices" in row["response"]["body"] for row in output)
        assert batch.usage.output_tokens == answered
        assert 0 <= batch.usage.input_tokens <= 3 * answered
        outcomes[name] = counts(batch)
    return outcomes


def test_wedged_batches_end_without_running_a_line_again(wedged):
    with wedged.serving() as client:
        assert see_to_the_end(client) == {
            "float": ("completed", 3, 0),
            "negative": ("completed", 1, 0),
            "string": ("completed", 2, 0),
            "cancelled": ("cancelled", 1, 1),
            "unfinished": ("completed", 2, 0),
        }
    assert wedged.asked == ["hold"]


def test_wedged_batches_are_listed_and_can_be_cancelled(wedged):
    with wedged.serving("--no-worker") as client:
        assert len(httpx2.get(f"{client.base_url}batches").raise_for_status().json()["data"]) == 6
        batch = named(client)["unfinished"]
        assert counts(batch) == ("in_progress", 1, 0)
        result = wedged.batch("cancel", batch.id)
        assert result.returncode == 0, result.stderr
        assert counts(client.batches.retrieve(batch.id)) == ("cancelled", 1, 1)


def test_wedged_batches_end_after_their_expiry_too(wedged):
    wedged.age = 48 * HOUR
    with wedged.serving("--no-worker") as client:
        outcomes = see_to_the_end(client)
    assert (outcomes["unfinished"], outcomes["cancelled"]) == (("expired", 1, 1), ("cancelled", 1, 1))
    assert [outcomes[name][1:] for name in ("float", "negative", "string")] == [(3, 0), (1, 0), (2, 0)]
