import time

from emberline.engine.limits import Limits
from tests.support.batches import numbered, submit, wait
from tests.support.scripted import ScriptedRunner, scripted_backend
from tests.support.serving import client_for, serving, settings_for


def test_a_worker_keeps_as_many_lines_in_flight_as_the_device_runs(tmp_path):
    settings, runner, widths = settings_for(store=str(tmp_path)), ScriptedRunner(), [0]

    def dawdle_until_full(chunks):
        widths.append(len(chunks))
        time.sleep(0.1 * (max(widths) < 100))

    runner.on_step = dawdle_until_full
    runner.say(*["a"] * 200)
    backend = scripted_backend(
        settings, runner, limits=Limits(blocks=2000, step_tokens=4096, max_running=100)
    )
    with serving(settings, backend) as url:
        client = client_for(url)
        assert wait(client, submit(client, numbered(100))).status == "completed"
    assert max(widths) == 100 > settings.max_running * 1.25
