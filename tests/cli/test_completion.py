"""The bash script, as bash calls it."""

from harness import CommandTest


class Completion(CommandTest):
    def offers(self, line):
        return self.shell(
            f"source <(optbench completion bash); COMP_LINE='{line}' COMP_POINT={len(line)}; "
            '_optbench; echo "${COMPREPLY[@]}"'
        ).stdout.split()

    def test_commands_flags_values_suites_and_files(self):
        (self.folder / "sheet.json").touch()
        for line, words in {
            "optbench co": ["compare", "completion"],
            "optbench run --exp": ["--exp-avg-dtype", "--exp-avg-sq-dtype"],
            "optbench compare --mar": ["--markdown"],
            "optbench run --rounding ": ["nearest", "stochastic"],
            "optbench run --rounding=s": ["stochastic"],
            "optbench plan --moment-dtype fp32,b": ["fp32,bf16"],
            "optbench run quick sh": ["shapes", "sheet.json"],
            "optbench run --from sh": [],
        }.items():
            self.assertEqual(self.offers(line), words, line)

    def test_an_unknown_shell_is_refused(self):
        self.assertIn("bash, fish, zsh", self.optbench("completion", "csh", status=2).stderr)
