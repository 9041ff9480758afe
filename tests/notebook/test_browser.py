"""The form and the live view in real JupyterLab. `make compat` runs this on ipywidgets 7.7."""

import os
import re
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect

import ftmagic
from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.rendering import Note
from tests.support.encoders import tickets
from tests.support.lab import CHROMIUM, jupyter_lab
from tests.support.tiny import colour_rows

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH, or in $CHROMIUM"
)

DATA = f"""%load_ext ftmagic
import pandas as pd
colours = pd.DataFrame({colour_rows()}).set_axis(["asked", "said"], axis=1).assign(note="none")
other = pd.DataFrame({{"question": ["why"], "answer": ["because"]}})
other[[f"{{'a_long_name_' * 4}}{{n}}" for n in range(3)]] = 1"""
ENDLESS = "%%finetune endless --background\nmodel: {}\ndata: $other\nmax_steps: 2000\nsystem: Hi."


@pytest.fixture
def lab(warm, hub, tiny_model):
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    warm.for_workers()
    with jupyter_lab(width=1000, height=700) as lab:
        yield lab
        lab.page.screenshot(path="last.png")  # for whoever looks into a failure
        # From the widgets' own front end: version 7 calls MathJax 2, and a reopened one is gone.
        assert [each for each in lab.errors if not re.search("'Queue'|model not found", each)] == []


def see_the_chart_move(output):
    line = output.locator(".ftm-widgets .ftm-plot polyline").first
    expect(line).to_have_attribute("points", re.compile(" "))
    expect(line).not_to_have_attribute("points", line.get_attribute("points"))


@pytest.mark.slow
def test_from_the_form_to_its_cell_to_a_reopened_notebook(lab, tiny_model):
    lab.open(
        [DATA, "%finetune", ENDLESS.format(tiny_model), "%finetune runs", "%finetune chat run"]
    )
    lab.run(0)
    lab.run(1)
    form, results = (lab.output(1).locator(name) for name in (".ftm-form", ".ftm-results"))

    # Long names of columns wrap, so that the table stays inside the form.
    sample, whole = form.locator(".ftm-sample table").bounding_box(), form.bounding_box()
    assert sample["x"] + sample["width"] < whole["x"] + whole["width"]

    # From here on, the form is worked by keyboard alone.
    def press(name, within=form):
        lab.tab_to(within.get_by_role("button", name=name)).press("Enter")

    def pick(label):
        return lab.tab_to(form.locator(f".widget-dropdown:has(label:text-is('{label}')) select"))

    def fill(label, text):
        keys = lab.tab_to(form.get_by_label(label))
        keys.press("ControlOrMeta+a")
        keys.type(text)

    pick("Variable").press("ArrowDown")
    expect(form.locator(".ftm-cell")).to_contain_text("{prompt: asked, completion: note}")
    pick("Answer").type("said")
    expect(form.locator(".ftm-indented pre mark").first).to_contain_text("blue")
    lab.tab_to(form.get_by_role("button", name="Refresh")).type("text")  # X would cut the cell
    assert (lab.source(1), lab.source(5)) == ("%finetune", None)
    pick("Model").press("ArrowDown")
    expect(form.locator(".ftm-indented pre")).to_contain_text("<|im_start|>")
    press("More settings")
    fill("Epochs", "75")
    press("Running")
    fill("Save every", "often")
    expect(form.locator(".ftm-row.ftm-wrong")).to_contain_text("must be a time")
    expect(form.locator(".ftm-tabs")).to_contain_text("Running · 1 mistake")
    for name in ("Train", "Insert below"):
        expect(form.get_by_role("button", name=name)).to_be_disabled()
    fill("Save every", "9min")

    press("Check")
    expect(results).to_contain_text("Two trial steps ran")
    press("Train")
    see_the_chart_move(lab.output(1))
    lab.page.keyboard.press("Tab")
    expect(form.get_by_role("button", name="Stop")).to_be_focused()
    press("Stop")
    expect(form).to_contain_text("Stopped. Train resumes it.")
    stopped_at = len(ftmagic.open_run("run").history)
    assert 0 < stopped_at < 150

    press("Insert below")
    expect(lab.cell(2)).to_contain_text("epochs: 75")
    assert lab.source(2) == form.locator(".ftm-cell").inner_text().strip()
    lab.run(2)
    expect(lab.output(2)).to_contain_text("150 steps in")
    expect(lab.output(2)).to_contain_text(f"after step {stopped_at}")

    lab.run(3)
    see_the_chart_move(lab.output(3))
    press("Stop", lab.output(3))
    expect(lab.output(3).locator(".ftm-copy")).to_contain_text("again to resume")
    expect(lab.output(3).locator(".ftm-copy")).to_be_hidden()

    lab.run(4)
    overlay = lab.output(4).locator(".ftm-widgets")
    expect(overlay.locator(".ftm-plot polyline")).to_have_count(2)
    overlay.get_by_role("checkbox").first.uncheck()
    expect(overlay.locator(".ftm-plot polyline")).to_have_count(1)

    lab.run(5)
    lab.output(5).locator("textarea").fill("sky?")
    lab.output(5).locator("textarea").blur()
    press("Send", lab.output(5))
    expect(lab.output(5).locator(".ftm-copy")).to_contain_text("sky?")

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(form).to_be_hidden()
    expect(lab.output(1).locator(".ftm-copy .ftm-cell")).to_be_visible()

    lab.command("docmanager:save")
    lab.command("notebook:shutdown-kernel")
    Path("reopened.ipynb").write_bytes(Path("notebook.ipynb").read_bytes())
    lab.open(name="reopened.ipynb")
    expect(lab.output(1).locator(".ftm-copy .ftm-cell")).to_be_visible()
    expect(lab.output(1).locator(".jp-OutputArea-child").first).to_be_hidden()
    for index in (1, 2, 3):
        expect(lab.output(index).locator(".ftm-plot")).to_be_visible()
    expect(lab.output(5).locator(".ftm-copy")).to_contain_text("sky?")

    # A long answer leaves the other columns in sight, and an id stays as `attach` takes it.
    table = Table(["v/0a1b", "Loss"], [["x" * 400, "1.573"]])
    lab.page.set_content(Note(Verdict("ok", "Compared", ""), tables=[table])._repr_html_())
    assert lab.page.locator("th").first.inner_text() == "v/0a1b"
    number = lab.page.locator("td").last
    assert number.bounding_box()["x"] < 960
    lines = "cell => (r => (r.selectNodeContents(cell), r.getClientRects().length))(new Range())"
    assert number.evaluate(lines) == 1

    # In a narrow window, a long name stays inside its tile.
    tile = "<div><span>evaluation field_accuracy</span></div>"
    lab.page.locator("div.ftm").evaluate(
        "(view, html) => view.insertAdjacentHTML('beforeend', html)",  # it holds the styles
        f'<div class="ftm-figures">{tile * 12}</div>',
    )
    tiles = lab.page.locator(".ftm-figures div")
    assert tiles.evaluate_all("all => all.map(it => it.scrollWidth - it.clientWidth)") == [0] * 12


REVIEWED = """%load_ext ftmagic
import ftmagic
recipe = ftmagic.Recipe(model="tfidf", data="rows.csv", eval_data="none", tracking="none")
router = ftmagic.train(recipe, "router")"""


@pytest.mark.slow
def test_a_review_by_keyboard_outlasts_its_kernel(lab):
    tickets(80).drop_duplicates("prompt").to_csv("rows.csv", index=False)
    lab.open([REVIEWED, "router.review()"])

    def review():
        lab.run(0)
        lab.run(1)
        return lab.output(1).locator(".ftm-review")

    widget = review()
    keys, text = lab.tab_to(widget.locator("textarea")), widget.locator(".ftm-text")
    shown = []
    for number, key in enumerate("k1d", 1):
        shown.append(text.inner_text().strip())
        keys.press(key)
        expect(widget).to_contain_text(f"{number} of")
    keys.type("/whi\nsu" + "kk1u1d" * 6 + "kk")  # without waiting for a row to be drawn
    expect(widget).to_contain_text("30 of")
    following, decided = text.inner_text(), pd.read_csv("router-corrections.csv")
    assert (decided.prompt[:3].tolist(), decided.completion[3]) == (shown, "white")
    assert decided.decision[4:].tolist() == ["keep", "keep", "change", "drop"] * 6 + ["keep"] * 2
    assert lab.source(1) == "router.review()"  # D twice would have deleted the cell

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    widget = review()
    expect(widget).to_contain_text("30 of")
    expect(text).to_have_text(following)
    lab.tab_to(widget.locator("textarea")).press("k")
    expect(widget).to_contain_text("31 of")
    assert pd.read_csv("router-corrections.csv")[:30].equals(decided)
