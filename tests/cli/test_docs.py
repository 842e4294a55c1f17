"""The docs show what the program does."""

import re

from harness import ROOT, CommandTest


def without_times(text):
    return re.sub(r" +[\d.]+s$", "", text, flags=re.MULTILINE)


class Docs(CommandTest):
    def test_the_table_of_axes_is_the_programs(self):
        table = self.optbench("list", "--markdown").stdout
        self.assertIn(table, (ROOT / "docs/axes.md").read_text())

    def test_the_readme_shows_real_output(self):
        table = self.optbench("run").stdout.partition("Tested:")[0]
        self.assertIn(without_times(table), without_times((ROOT / "README.md").read_text()))

    def test_the_cluster_page_shows_a_real_plan(self):
        page = (ROOT / "docs/clusters.md").read_text()
        self.assertIn(
            self.shell(re.search("^optbench plan .*", page, re.MULTILINE)[0]).stdout, page
        )

    def test_every_layout_of_the_slurm_sweep_is_possible(self):
        page = (ROOT / "docs/clusters.md").read_text()
        axes = re.search(r"optbench run (--model llama3-8b.*?)--backend", page, re.DOTALL)[1]
        listed = self.shell(f"for world in 8 16 32; do optbench list {axes} ; done")
        self.assertEqual((len(listed.stdout.split()), listed.stderr.count("Dropped")), (23, 1))

    def test_the_example_suite_runs(self):
        example = re.search(r"```jsonc\n(.*?)```", (ROOT / "docs/suites.md").read_text(), re.DOTALL)
        (self.folder / "example.jsonc").write_text(example[1])
        summary = self.report("example.jsonc")["summary"]
        self.assertGreater(min(summary["pass"], summary["xfail"]), 0)
