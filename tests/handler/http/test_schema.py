"""schemathesis, against the schema that the server itself gives."""

import subprocess

import pytest

from tests.support.processes import tool_environment
from tests.support.running import json_lines, stand_in_server


@pytest.mark.slow
def test_no_generated_request_gets_a_5xx_or_hangs(tmp_path):
    tool = tool_environment("schemathesis", "schemathesis==4.32.5") / "schemathesis"
    with stand_in_server(tmp_path, max_output_tokens=4) as server:
        command = [
            tool,
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            "not_a_server_error",
            "--mode",
            "all",
        ]
        command += ["--max-examples", "50", "--seed", "1", "--request-timeout", "60", "--no-color"]
        command += ["--suppress-health-check", "all", "--continue-on-failure"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=3000)
        print(result.stdout[-2500:])
        assert result.returncode == 0, result.stdout + result.stderr
        server.wait_until_idle()
        lines = json_lines(server.log())
    # A stream that fails has already said 200, so only the log can tell.
    assert [line for line in lines if line["level"] in ("ERROR", "CRITICAL")] == []
    answered = {line["message"] for line in lines if line.get("generated_tokens")}
    assert {"POST /v1/chat/completions", "POST /v1/completions"} <= answered
