"""Take the README's images in real JupyterLab, of a real run. Run it as `make screenshots`.

With a folder as its argument it writes there instead, in both themes and at two widths.
The variable `TICKETS` names a CSV with `text` and `category`, for a choice, a review and a
threshold.
"""

import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from playwright.sync_api import expect  # noqa: E402

from tests.support.lab import jupyter_lab  # noqa: E402

HEIGHT = 3600
DATA = """\
%load_ext ftmagic
import pandas as pd
from ftmagic.ui.demo import training_rows
orders = pd.DataFrame(training_rows(120)).set_axis(["said", "ticket"], axis=1)"""
SIZES = '\norders["size"] = orders.ticket.str.extract(" ([SML]) ")'
SWEEP = """\
%%finetune sizes
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: $orders
columns: {prompt: said, completion: size}
sweep: auto"""
CHOICE = """\
%%finetune router
data: $tickets
columns: {prompt: text, completion: category}"""
PROOF = "router.threshold(accuracy=0.95)"


def take(folder, looks):
    with jupyter_lab(height=HEIGHT, scale=1 if len(looks) > 1 else 1.5) as lab:

        def image(name, element):
            for theme, width in looks:
                lab.page.set_viewport_size({"width": width, "height": HEIGHT})
                lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                expect(lab.page.locator("body")).to_have_attribute(
                    "data-jp-theme-name", f"JupyterLab {theme}"
                )
                expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
                lab.page.wait_for_timeout(500)
                suffix = f"-{theme.lower()}-{width}" * (len(looks) > 1)
                element.evaluate("element => element.scrollIntoView({block: 'nearest'})")
                # By its box, since a live view is replaced at each redraw.
                box = element.evaluate("element => element.getBoundingClientRect().toJSON()")
                clip = {side: box[side] for side in ("x", "y", "width", "height")}
                lab.page.screenshot(path=folder / f"{name}{suffix}.png", clip=clip)

        shutil.copytree(ROOT / "tests" / "importers" / "sources", ".", dirs_exist_ok=True)
        Path("rows.jsonl").touch()
        lab.open([DATA, "%finetune", "%finetune import axolotl.yml"])
        lab.run(0)
        lab.run(2)
        image("import", lab.output(2).locator("div.ftm"))
        lab.run(1)
        form = lab.output(1).locator(".ftm-form")
        expect(form.locator(".ftm-indented pre")).to_be_visible()
        image("form", form)
        form.locator(".widget-dropdown:has(label:text-is('Model')) select").select_option(index=1)
        for label, text in (("System prompt", "Write the ticket."), ("Name", "barista")):
            form.get_by_label(label).fill(text)
            form.get_by_label(label).blur()
        expect(form.locator(".ftm-indented pre")).to_contain_text("Write the ticket.")
        expect(form.locator(".ftm-cell")).to_contain_text("barista")

        form.get_by_role("button", name="Train").click()
        results = lab.output(1).locator(".ftm-results")
        expect(results).to_contain_text("Ready", timeout=900_000)
        image("panel", results.locator("> *").nth(1))
        expect(results).to_contain_text(re.compile(r"Step 3\d"), timeout=900_000)
        image("live", results.locator("> *").nth(0))
        form.get_by_role("button", name="Stop").click()
        expect(form).to_contain_text("Train resumes it")

        lab.open([DATA + SIZES, SWEEP, "sizes.scores"], "sweep.ipynb")
        for index in range(3):
            lab.run(index)
        image("sweep", lab.output(1).locator("div.ftm").last)
        image("evaluation", lab.output(2).locator("div.ftm"))

        if tickets := os.environ.get("TICKETS"):
            lab.open(
                [f"{DATA}\ntickets = pd.read_csv({tickets!r})", CHOICE, "router.review()", PROOF],
                "choice.ipynb",
            )
            for index in range(2):
                lab.run(index)
            image("choice", lab.output(1).locator("div.ftm").last)
            lab.run(2)
            review = lab.output(2).locator(".ftm-review")
            lab.tab_to(review.locator("textarea")).type("kk1k")
            expect(review).to_contain_text("4 of")
            image("review", review)
            lab.run(3)
            image("threshold", lab.output(3).locator("div.ftm").last)


if __name__ == "__main__":
    target = Path(sys.argv[1] if sys.argv[1:] else ROOT / "docs" / "images").absolute()
    target.mkdir(exist_ok=True)
    every_look = list(product(("Light", "Dark"), (1400, 700)))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["XDG_STATE_HOME"] = scratch
        take(target, every_look if sys.argv[1:] else [("Light", 1100)])
