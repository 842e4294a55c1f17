"""The HTML page, in Chromium."""

import html
import json
import re
import shutil

from harness import ROOT
from test_exports import hostile_run
from test_timeline import long_job
from trace_harness import TraceTest

# It runs after the page's own script, and leaves what it saw in the title.
PROBE = """<script>
const all = (query) => [...document.querySelectorAll(query)];
const texts = (query) => all(query).map((node) => node.textContent);
const seen = {
  verdict: texts("h1"), sections: all("section").map((node) => node.id),
  injected: all("img, h1 *, article b").length, repros: texts("#failures .repro"),
  overflows: document.documentElement.scrollWidth > innerWidth,
  tensors: texts("#tensors td:first-child"), curves: all("#drift polyline").length,
  dots: all("#cost circle").length, bars: all(".track div").length,
  listed: all("#cases article").length, page: getComputedStyle(document.body).backgroundColor,
  broken: /NaN|undefined/.test(document.querySelector("main").innerHTML),
  panels: texts("#timeline figcaption b"), skips: texts("#timeline rect"),
  marks: [...new Set(texts("#timeline line.restart, #timeline line.failure"))],
  sizes: texts("#checkpoint figure:first-child circle title"),
  fetched: performance.getEntriesByType("resource").length,
};
document.querySelector("#matrix td button")?.click();
document.title = JSON.stringify({ ...seen, chosen: texts("#cases h2") });
</script>"""


class Page(TraceTest):
    def seen(self, width=1280, *flags):
        (self.folder / "probed.html").write_text((self.folder / "r.html").read_text() + PROBE)
        browser = [shutil.which("chromium"), "--headless", "--no-sandbox", "--disable-gpu"]
        browser += ["--disable-background-networking", f"--user-data-dir={self.folder / 'profile'}"]
        page = (self.folder / "probed.html").as_uri()
        dom = self.finish(
            [*browser, f"--window-size={width},900", *flags, "--dump-dom", page], 0
        ).stdout
        seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom, re.DOTALL)[1]))
        self.assertEqual(
            [seen[key] for key in ("overflows", "broken", "injected", "fetched")],
            [False, False, 0, 0],
        )
        return seen

    def test_names_stay_text_and_a_failure_has_its_reproducer(self):
        hostile_run(self, "--html", "r.html")
        seen = self.seen(500)
        failure = json.loads((self.folder / "r.json").read_text())["cases"][1]
        self.assertEqual((seen["verdict"], seen["repros"]), (["FAIL"], [failure["repro"]]))
        self.assertIn("</script><img src=x", seen["tensors"][0])

    def test_it_has_every_section_in_light_and_dark(self):
        trained = (
            "--grads",
            "backprop",
            "--model",
            "linear",
            "--steps",
            "30",
            "--moment-dtype",
            "fp32,bf16,fp8",
        )
        self.shell(f"optbench run {' '.join(trained)} --max-drift 9 --json run.json")
        self.optbench(
            "bench",
            "--model",
            "999",
            "--subject",
            "optbench,scalar",
            "--rounds=3",
            "--json=bench.json",
        )
        self.optbench("report", "run.json", "bench.json", "--html", "r.html")
        light, dark = self.seen(), self.seen(500, "--blink-settings=preferredColorScheme=0")
        self.assertEqual(
            light["sections"], ["matrix", "drift", "cost", "loss", "tensors", "speed", "cases"]
        )
        self.assertEqual([light[key] for key in ("curves", "dots", "bars", "listed")], [3, 3, 2, 5])
        self.assertNotEqual(light["page"], dark["page"])

    def test_a_recorded_job_is_plotted_with_its_restart_and_its_failure(self):
        folder, steps = long_job(self)
        steps[2].values("after/param/fc.bias")[0] = 1
        steps[2].save(folder)
        self.optbench("check", folder, "--json", "r.json", status=1)
        self.optbench("report", "r.json", "--html", "r.html", status=1)
        seen = self.seen(500)
        panels = ["Learning rate", "Gradient norm", "Loss scale", "Skipped steps"]
        self.assertEqual(seen["panels"], panels)
        self.assertEqual(seen["marks"], ["a restart before step 50000", "step fails at step 3"])
        self.assertIn("12 of steps 70010 to 70021", seen["skips"])

    def test_a_checkpoint_has_a_dot_for_each_tensor(self):
        self.optbench("check", ROOT / "tests/data/sharded-checkpoint-v1", "--html", "r.html")
        seen = self.seen(500)
        self.assertEqual(seen["sections"], ["checkpoint", "cases"])
        self.assertEqual([dot.partition(":")[0] for dot in seen["sizes"]], ["matrix", "norm"])

    def test_two_thousand_cases_are_paged_and_a_cell_filters_them(self):
        seeds = ",".join(map(str, range(100)))
        sweep = (
            "--model=64",
            "--steps=3",
            "--moment-dtype=fp32,bf16,fp16,fp8",
            "--lr=1,.1,.01,.001,.0001",
        )
        self.optbench(
            "run", *sweep, "--seed", seeds, "--max-drift=9", "--jobs=2", "--html", "r.html"
        )
        for width in (1280, 500):
            seen = self.seen(width)
            self.assertEqual(
                [seen[key] for key in ("dots", "listed", "chosen")], [2000, 25, ["Cases (100)"]]
            )
