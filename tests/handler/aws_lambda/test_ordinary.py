"""The streaming runtime as an ordinary function: one slot, and ten seconds to start."""

import boto3
import openai
import pytest

from tests.support.functions import CAPITAL, KEY, deployed, has_model
from tests.support.processes import SMOL, emberline
from tests.support.serving import joined


def test_it_starts_without_the_model_and_its_first_chat_loads_that_from_s3(aws, baked, no_hub, tmp_path):
    place = f"s3://{aws.bucket}/models/smol"
    assert emberline("bake", "--model", baked, "--out", place, cwd=tmp_path).returncode == 0
    secret = boto3.Session().client("secretsmanager").create_secret(Name=aws.bucket, SecretString=f"{KEY}\n")
    settings = {"model": place, "model_name": SMOL, "api_key_secret": secret["ARN"], **aws.settings}
    with deployed(tmp_path, env=no_hub, **settings) as function:
        assert function.had_model_at_first_next is False
        with pytest.raises(openai.AuthenticationError):
            function.client(api_key="wrong").chat.completions.create(**CAPITAL)
        assert [model.id for model in function.client().models.list()] == [SMOL]
        assert not has_model(function.process)

        assert "Paris" in joined(list(function.client().chat.completions.create(stream=True, **CAPITAL)))[0]
        assert has_model(function.process)
        assert len(function.service.free_slots) <= 1
        function.process.terminate()
        assert function.process.wait(60) == 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_running": 0}, "EMBERLINE_MAX_RUNNING"),
        ({"api_key_secret": "absent"}, "EMBERLINE_API_KEY_SECRET"),
    ],
)
def test_a_start_that_fails_tells_lambda_why(aws, tmp_path, settings, reason):
    with deployed(tmp_path, **aws.settings | settings) as function:
        assert function.process.wait(60) != 0
        assert reason in function.service.init_error["errorMessage"]


def test_outside_lambda_it_points_to_serve(tmp_path):
    result = emberline("lambda", cwd=tmp_path)
    assert (result.returncode, "use `emberline serve`" in result.stderr) == (2, True)


def test_on_managed_instances_a_model_that_cannot_load_tells_lambda_why(tmp_path):
    with deployed(tmp_path, env={"AWS_LAMBDA_MAX_CONCURRENCY": "2"}, model="./nowhere") as function:
        assert function.process.wait(120) != 0
        assert "'./nowhere' does not exist" in function.service.init_error["errorMessage"]
