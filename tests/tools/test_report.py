"""The report's drawing, and its page as a browser shows it."""

import html
import itertools
import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import dotfuse as df
from dotfuse.pipelines.pipeline import fusion_passes
from dotfuse.tools.report.layout import BOX_HEIGHT, BOX_WIDTH, lay_out
from dotfuse.tools.report.page import Report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


def in_browser(page, script, folder):
    """What a script returns when it runs in the page, once that has loaded."""
    probe = f"""<script>
        const all = (selector) => [...document.querySelectorAll(selector)];
        const type = (text) => {{ $("#search").value = text; $("#search").oninput(); }};
        document.title = JSON.stringify((() => {{ {script} }})());
    </script>"""
    (folder / "probed.html").write_text(page + probe, "utf-8")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={folder / 'profile'}", "--window-size=1400,900", "--dump-dom"]
    command = [CHROMIUM, *flags, (folder / "probed.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_boxes_do_not_overlap_and_arrows_point_down():
    draw = random.Random(0)
    inputs = [draw.sample(range(max(0, n - 12), n), min(n, draw.randint(0, 2))) for n in range(300)]
    layout = lay_out(inputs)
    for (x1, y1), (x2, y2) in itertools.combinations(layout.corners, 2):
        assert abs(x1 - x2) > BOX_WIDTH or abs(y1 - y2) > BOX_HEIGHT
    assert all(0 <= x <= layout.width - BOX_WIDTH for x, _ in layout.corners)
    assert len(layout.arrows) == sum(map(len, inputs))
    assert all(layout.corners[a][1] < layout.corners[b][1] for a, b, _ in layout.arrows)


@needs_chromium
def test_the_page_shows_each_mlir_ops_nodes_mlir_time_and_error(dotfuse, tmp_path):
    dotfuse("report model.onnx --cpu --dim batch=2 --dim length=3 --seconds 0.1 -o page.html")
    page = Path("page.html").read_text("utf-8")
    assert not re.search(r"""(src|href)=["'](?!data:)|https?://""", page)
    seen = in_browser(
        page,
        """all("tbody tr")[1].click();
           return {rows: all("tbody tr").map((row) => [...row.cells].map((c) => c.textContent)),
                   details: $("#details").innerText, bold: all("b").length,
                   boxes: all("svg g").length, header: $("header").innerText};""",
        tmp_path,
    )
    assert [row[1].split()[0] for row in seen["rows"]] == ["pointwise", "dot"]
    assert all(
        re.fullmatch(r"[\d.]+ [um]s", row[2]) and float(row[3]) < 1e-5 for row in seen["rows"]
    )
    for part in ("/layer/<b>MatMul</script>\n", "activate", "relu(", "func.func", "TFLOP/s"):
        assert part in seen["details"]
    assert (seen["bold"], seen["boxes"]) == (0, 5)
    assert "model.onnx" in seen["header"] and "Relative error" in seen["header"]


def test_a_report_for_an_absent_device_has_the_graph_alone(dotfuse):
    if "rocm" not in dotfuse("devices --json").json["absent"]:
        pytest.skip("a ROCm device is present")
    assert "has no times or errors" in dotfuse("report layers.dfir --arch gfx942").err
    assert "func.func" in Path("report.html").read_text("utf-8")


@needs_chromium
def test_a_node_among_500_is_found_and_brought_into_view(tmp_path):
    lines = ["v0 = @param:x -> f32[4,4]", "v1 = @param:y -> f32[4,4]"]
    lines += [
        f'v{n} = dot(v{n - 1}, v{n - 1 - n % 2 * 2 * (n > 2)}) from "layer{n}."'
        for n in range(2, 502)
    ]
    program = df.parse_text("\n".join(lines))
    program.apply(fusion_passes())
    seen = in_browser(
        Report("long", program).html(),
        """const before = $("#count").textContent;
           type("LAYER437.");
           $("#search").dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", bubbles: true}));
           const box = $("svg g.chosen").getBoundingClientRect();
           return {before, after: $("#count").textContent, nodes: $("#details pre").textContent,
                   visible: box.top > 0 && box.bottom < innerHeight && box.height > 20};""",
        tmp_path,
    )
    assert seen == {
        "before": "500 of 500",
        "after": "1 of 500",
        "nodes": "layer437.",
        "visible": True,
    }
