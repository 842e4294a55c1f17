"""The manual's figures are the program's, and its links lead somewhere."""

import re

from harness import ROOT, CommandTest
from manual import PAGES, examples_in, shows


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Docs(CommandTest):
    def test_each_link_leads_to_a_file_and_a_heading(self):
        linked = {ROOT / "README.md"}
        for page in [*PAGES, ROOT / "CHANGELOG.md"]:
            for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
                with self.subTest(page=page.name, path=path, anchor=anchor):
                    target = (page.parent / path).resolve() if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors_of(target))
                    linked.add(target)
        self.assertLessEqual(set(PAGES), linked)

    def test_each_page_that_the_source_names_exists(self):
        folders = ("lib", "tools", "kernels", "cmake", "examples", "suites", "benchmarks", "tests")
        files = (path for name in folders for path in (ROOT / name).rglob("*") if path.is_file())
        for file in (file for file in files if file.suffix != ".pyc"):
            for name in re.findall(rb"\bdocs/[\w/.-]+\.(?:md|json)", file.read_bytes()):
                self.assertTrue((ROOT / name.decode()).exists(), (file, name))

    def test_output_that_is_the_same_everywhere_is_shown_to_the_digit(self):
        (self.folder / "examples").symlink_to(ROOT / "examples")
        examples = [
            (lines[0], shown)
            for page in PAGES
            for lines, shown in examples_in(page)
            if shown and lines[0].startswith(("optbench plan", "optbench advise --from"))
        ]
        self.assertEqual(len(examples), 2)
        for line, shown in examples:
            printed = self.shell(line).stdout
            self.assertTrue(shows(shown, printed), printed)
            self.assertFalse(shows(shown.replace("2", "3"), printed))

    def test_every_layout_of_the_slurm_sweep_is_possible(self):
        page = (ROOT / "docs/guide/sweep-a-cluster.md").read_text()
        axes = re.search(r"optbench run (--model llama3-8b.*?)--backend", page, re.DOTALL)[1]
        listed = self.shell(f"for world in 8 16 32; do optbench list {axes} ; done")
        self.assertEqual((len(listed.stdout.split()), listed.stderr.count("Dropped")), (23, 1))

    def test_the_example_suite_runs(self):
        page = (ROOT / "docs/reference/suites.md").read_text()
        example = re.search(r"```jsonc\n(.*?)```", page, re.DOTALL)
        (self.folder / "example.jsonc").write_text(example[1])
        summary = self.report("example.jsonc")["summary"]
        self.assertGreater(min(summary["pass"], summary["xfail"]), 0)
