import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from perfkit.analysis import bins
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.summary import summarise
from perfkit.core.phases import PHASES
from perfkit.render.page import render_page
from perfkit.runs.reader import read_run
from tests.rigs.calls import calls
from tests.rigs.records import HEALTHY_US, write_run

HOSTILE = '</script><img src=x onerror="window.ran=1">\x1b{{7*7}}' + "W" * 150
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# Opens each page in a wide and a narrow frame, points at its charts, and prints what it saw.
HARNESS = """<!doctype html><meta charset="utf-8"><body><script>
const pages = %s, seen = {};
for (const [name, source] of Object.entries(pages)) for (const width of [1200, 360]) {
  const frame = document.createElement("iframe");
  frame.style.cssText = `width:${width}px;height:900px`;
  frame.srcdoc = source.replace("<head>", `<head><script>window.faults = [];
    addEventListener("error", (e) => faults.push(e.message), true);
    addEventListener("securitypolicyviolation", (e) => faults.push(e.blockedURI));<\\/script>`);
  frame.onload = () => {
    const view = frame.contentWindow, page = view.document, tips = {};
    const folded = [...page.querySelectorAll(".folded")];
    for (const details of folded) details.open = true;
    for (const plot of page.querySelectorAll(".plot")) {
      const box = plot.getBoundingClientRect();
      const at = {clientX: box.left + 0.9 * box.width, clientY: box.top + 0.51 * box.height};
      plot.dispatchEvent(new view.PointerEvent("pointermove", at));
      tips[plot.closest("section").id] = page.getElementById("tip").innerText;
    }
    page.getElementById("tip").hidden = true;
    const boxes = [...page.querySelectorAll("details[open] > .flame button")];
    const share = (box) => Math.round(100 * box.offsetWidth / box.parentNode.offsetWidth);
    const flame = [boxes.map(share), (boxes.at(-1)?.click(), boxes.map(share))];
    const isWrapped = (part) => {
      const words = page.createRange();
      words.selectNodeContents(part);
      return words.getClientRects().length > 1;
    };
    const wrapped = [...page.querySelectorAll(".tiles :is(dt, b, span)")].filter(isWrapped);
    seen[`${name} ${width}`] = {
      wrapped: wrapped.map((part) => part.innerText),
      folded: folded.map((details) => details.parentNode.id),
      tips, flame, faults: view.faults, ran: !!view.ran, text: page.body.innerText,
      requests: view.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      sections: [...page.querySelectorAll("section")].map((section) => section.id),
    };
  };
  document.body.append(frame);
}
onload = () => { document.body.innerHTML = "<pre></pre>";
  document.querySelector("pre").textContent = JSON.stringify(seen); };
</script>"""


def page_of(path):
    times = StepTimes(read_run(path))
    return render_page(summarise(times.run, times), times).decode()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def write(name, **options):
        return write_run(tmp_path_factory.mktemp(name), **options)

    def stuck(rank):
        state = {"spell": 1, "step": 100, "phase": "data", "idle_s": 400, "step_s": 400}
        return [{"kind": "stuck", **state, "collectives": 100 + (rank != 2)}]

    timer = {"count": 1, "total_s": 1, "min_s": 1, "max_s": 1, "buckets": [0], "counts": [1]}
    flops = {"kind": "counts", "name": "flops", "steps": [*range(100)], "in_validation": 0}
    flops["values"] = [9e9] * 100
    peak = {"kind": "host_peak", "bytes": 10**9, "is_lower_bound": True}
    late_us = {**HEALTHY_US, "data": lambda rank, step: 15_000 * (rank == 517) * (step >= 70)}
    rising_us = {"forward": lambda rank, step: 9_000 + 1_000 * (step // 100_000)}
    return {
        "real": Path(__file__).parents[1] / "runs" / "format1",
        "wide": write("wide", ranks=1024, steps=125, us=late_us),
        "long": write("long", steps=1_000_000, us=rising_us, settings={"every_n": 1000}),
        "hang": write("hang", ranks=4, status=None, lines=stuck),
        "empty": write("empty", steps=0),
        "tiles": write("tiles", facts={"positions": 800, "padding": 300}, lines=[flops, peak]),
        "hostile": write(
            "hostile",
            us={**HEALTHY_US, f"callbacks/{HOSTILE}": 9_000},
            settings={HOSTILE: HOSTILE},
            environment={"framework": HOSTILE},
            lines=[
                {"kind": "note", "message": f"`{HOSTILE}`"},
                {"kind": "timers", "timers": {HOSTILE: {"host": timer}}},
                calls(("backward", 3, "a.py:1 in f"), ("backward", 1, f"a.py:2 in {HOSTILE} > g")),
            ],
        ),
    }


@pytest.fixture(scope="module")
def pages(folders):
    return {name: page_of(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def seen(pages, tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    folder = tmp_path_factory.mktemp("browser")
    (folder / "all.html").write_text(HARNESS % json.dumps(pages).replace("<", r"\u003c"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    done = subprocess.run(
        [CHROMIUM, *flags, (folder / "all.html").as_uri()], capture_output=True, timeout=200
    )
    found = re.search("<body><pre>(.*)</pre>", done.stdout.decode(), re.DOTALL)
    assert found, done.stderr
    return json.loads(html.unescape(found[1]))


def test_every_page_is_small_and_refers_to_nothing_outside(pages):
    for page in pages.values():
        assert len(page) < 1_000_000
        assert set(re.findall(r'(?:href|src)="([^"]*)', page)) <= {"data:,", "#notes"}
        assert not re.search(r"url\(|@import|https?:", page)


def test_every_phase_has_a_colour_of_its_own(pages):
    colours = dict(re.findall(r"\.c-(\w+)[^{]*\{ --c: ([^;]+);", pages["empty"]))
    assert len({colours[phase] for phase in PHASES}) == len(PHASES)


def test_binning_keeps_the_time_and_the_one_slow_rank_in_a_thousand(folders):
    times = StepTimes(read_run(folders["wide"]))
    columns = bins.Columns(times)
    total_ms = sum(bins.phases_ms(times, columns).values()) @ columns.sizes
    assert total_ms / 1e3 == pytest.approx(times.wall_s, rel=1e-4)
    heat = bins.heat_map(times, columns)
    hot = heat.share > 0.2
    assert np.argwhere(hot).tolist() == [[517 // 16, step] for step in range(70, 125)]
    assert set(heat.ranks[hot]) == {517}
    assert {heat.phases[cause] for cause in heat.causes[hot]} == {"data"}


def test_a_stall_does_not_flatten_the_histogram_and_is_not_lost(tmp_path):
    us = {**HEALTHY_US, "other": lambda rank, step: 6e7 * (step == 500)}
    histogram = bins.step_histogram(StepTimes(read_run(write_run(tmp_path, steps=1000, us=us))))
    assert (histogram.counts.sum(), histogram.beyond) == (999, 1)
    assert histogram.counts.max() < 200


def test_in_a_browser_no_page_errs_fetches_or_overflows(seen, pages):
    assert len(seen) == 2 * len(pages)
    for name, page in seen.items():
        assert (page["faults"], page["requests"], page["overflow"]) == ([], 0, 0), name
        assert page["sections"][0] == "findings"
        assert not re.search(r"\b(nan|NaN|None|undefined|inf)\b", page["text"]), name


def test_in_a_browser_no_tile_wraps(seen):
    assert "GFLOP/s" in seen["tiles 1200"]["text"]
    assert [name for name, page in seen.items() if page["wrapped"]] == []


def test_in_a_browser_users_text_stays_text(seen):
    page = seen["hostile 1200"]
    assert not page["ran"]
    assert page["text"].count(HOSTILE.replace("\x1b", r"\x1b")) >= 7


def test_in_a_browser_pointing_gives_the_figures(seen):
    assert re.search(
        r"(?s)Step 112.*rank 517.*\+1\d\.\d ms.*mostly data", seen["wide 1200"]["tips"]["heat-map"]
    )
    assert re.search(
        r"(?s)Steps 896,000 to 903,999.*17\.5 ms", seen["long 360"]["tips"]["timeline"]
    )
    assert re.search(r"host\s+\d+ MB|no sample", seen["real 1200"]["tips"]["memory"])


def test_in_a_browser_a_click_widens_a_box_of_the_flame_graph(seen):
    assert seen["hostile 1200"]["flame"] == [[75, 25, 25], [0, 100, 100]]


def test_in_a_browser_each_run_has_its_sections(seen):
    assert " ".join(seen["real 1200"]["sections"]) == (
        "findings phases by-rank inside model timeline heat-map step-times memory start-up goodput "
        "timers dataloader probes traces settings environment"
    )
    assert "The job hangs: rank 2" in seen["hang 1200"]["text"]
    assert seen["empty 1200"]["sections"] == ["findings", "start-up", "settings", "environment"]
    assert "No steps were recorded" in seen["empty 1200"]["text"]


def test_in_a_browser_what_takes_no_time_is_folded(seen):
    assert "dataloader" in seen["hang 1200"]["folded"]
    assert "dataloader" not in seen["wide 1200"]["folded"]
    assert seen["empty 1200"]["folded"] == []


def test_the_page_keeps_what_a_finding_says_after_its_gain(tmp_path):
    in_turn_us = {**HEALTHY_US, "gc": lambda rank, step: 20_000 * (step % 4 == rank)}
    path = write_run(tmp_path, ranks=4, us=in_turn_us)
    (finding,) = summarise(read_run(path))["findings"]
    seen, _, aside = re.split(r" (Fixing it makes .* faster\.) ", finding["message"])
    assert f"<h2>{seen} {aside}</h2>" in page_of(path)
