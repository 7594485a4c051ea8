"""One Emberline relays to another, which runs the real model."""

import sys
from contextlib import contextmanager

import openai
import pytest

from tests.support.batches import numbered, reply_text, rows, submit, wait
from tests.support.functions import CAPITAL, KEY, first_text, has_model
from tests.support.processes import SMOL, eventually, free_port, running, serve_process, variables, wait_for
from tests.support.serving import client_for, joined
from tests.support.watched import WATCHED, Steps


@contextmanager
def second_server(folder, port):
    env = variables({"model": SMOL, "port": port, "api_key": KEY}) | {"OMP_NUM_THREADS": "1"}
    with running([*WATCHED, "serve", "--no-worker"], folder / "second.log", env) as process:
        wait_for(f"http://127.0.0.1:{port}/ready", process)
        yield process


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_batch_outlives_a_kill_and_a_restart_of_the_upstream_server(tmp_path):
    (folder := tmp_path / "second").mkdir()
    steps, port = Steps(folder), free_port()
    settings = {"upstream_url": f"http://127.0.0.1:{port}", "upstream_api_key": KEY, "lease_seconds": 6}
    lines = numbered(4, max_tokens=1, temperature=0)
    lines += [each | {"custom_id": f"long-{n}"} for n, each in enumerate(numbered(4, **CAPITAL))]

    with serve_process(tmp_path, **settings) as (url, relay):
        client = client_for(url)
        with second_server(folder, port) as second:
            steps.hold(after_tokens=5)
            batch = submit(client, lines)
            eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed == 4)
            stream = client.chat.completions.create(stream=True, **CAPITAL)
            second.kill()
            with pytest.raises(openai.APIError, match="broke off"):
                list(stream)
        assert client.batches.retrieve(batch.id).status == "in_progress"

        steps.reset()
        with second_server(folder, port):
            batch = wait(client, batch)
            assert (batch.status, batch.error_file_id) == ("completed", None)
            output = rows(client, batch.output_file_id)
            assert [row["custom_id"] for row in output] == [each["custom_id"] for each in lines]
            assert all("Paris" in reply_text(row) for row in output[4:])

            steps.hold(after_tokens=1)
            stream = client.chat.completions.create(stream=True, **CAPITAL)
            text = first_text(stream)
            steps.release()
            assert text + joined(list(stream))[0] == reply_text(output[-1])
        assert not has_model(relay)
