"""Real kernels that are restarted under a run."""

from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import ftmagic
from tests.support.kernels import events_hold, wait_until, write_recipe
from tests.support.tiny import colour_rows

BODY = "max_steps: 120\nbatch_size: 2\nlora: {dropout: 0.2}\n"


def say(client, cell):
    outputs = []
    reply = client.execute_interactive(cell, timeout=240, output_hook=outputs.append)
    assert reply["content"]["status"] == "ok", reply["content"]
    contents = [each["content"] for each in outputs]
    return "".join(c.get("text") or c.get("data", {}).get("text/plain", "") for c in contents)


@pytest.mark.slow
def test_a_foreground_run_resumes_and_a_background_one_goes_on(tiny_model, warm):
    warm.for_workers()
    recipe = Path(write_recipe(tiny_model, colour_rows(), BODY)).read_text()
    manager, client = start_new_kernel()

    def restart():
        manager.restart_kernel()
        client.wait_for_ready()
        say(client, "%load_ext ftmagic")

    try:
        say(client, "%load_ext ftmagic")
        client.execute(f"%%finetune broken\n{recipe}")
        wait_until(lambda: events_hold('"kind":"step"'))
        manager.shutdown_kernel(now=True, restart=True)
        wait_until(lambda: ftmagic.open_run("broken").status == "stopped")
        restart()
        assert "In the background" in say(client, f"%%finetune unbroken --background\n{recipe}")
        restart()
        assert "running" in say(client, "%finetune runs")
        assert "Resumed" in say(client, f"%%finetune broken\n{recipe}")
        assert "FINISHED" in say(client, "%finetune attach unbroken")
        weights = "(run.adapter / 'adapter_model.safetensors').read_bytes()"
        assert say(client, f"len({{{weights} for run in (broken, unbroken)}})") == "1"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        for run in Path().glob("ftmagic-runs/*/*"):
            ftmagic.open_run(run).stop()
