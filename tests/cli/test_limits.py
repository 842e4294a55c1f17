"""Input past a limit exits 2, in a process that could not have held it."""

import json
import struct

from harness import CommandTest

MEBIBYTES = 400


class Limits(CommandTest):
    def assert_refused(self, words, arguments, text=None):
        if text is not None:
            file = self.folder / arguments.split()[-1]
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        done = self.shell(f"ulimit -v {MEBIBYTES << 10}; optbench {arguments}", status=2)
        self.assertIn(words, done.stderr)
        self.assertLess(len(done.stderr), 3000)

    def test_file_sizes(self):
        for name in ("huge.json", "huge.safetensors.index.json"):
            with (self.folder / name).open("wb") as file:
                file.truncate(3 << 30)
        for limit, arguments in [
            ("16.0 MiB", "run huge.json"),
            ("16.0 MiB", "run /dev/zero"),
            ("16.0 MiB", "run --model huge.json"),
            ("128.0 MiB", "run --model huge.safetensors.index.json"),
            ("2.0 MiB", "run --from huge.json"),
            ("2.0 GiB", "report huge.json"),
        ]:
            self.assert_refused(f"larger than {limit}", arguments)
        self.assert_refused(
            "not a safetensors file", "run --model input", struct.pack("<Q", 1 << 40)
        )

    def test_a_model_whose_copies_do_not_fit_is_streamed_and_not_refused(self):
        line = "optbench run --model 7000000 --steps 2 --backend cpu --threads 2 --json -"
        roomy, streamed = (
            json.loads(self.shell(limit + line).stdout)["cases"][0]
            for limit in ("", f"ulimit -v {MEBIBYTES << 10}; ")
        )
        self.assertIn("was streamed", streamed["warnings"][-1])
        self.assertEqual(streamed["warnings"][:-1], roomy["warnings"])
        for key in ("status", "checks", "digest"):
            self.assertEqual(streamed[key], roomy[key])

    def test_a_case_with_no_room_for_its_resumed_copy_names_the_flag_that_drops_it(self):
        line = "ulimit -v 200000; optbench run --model 3000000 --steps 2 --threads 1 --backend cpu"
        (case,) = json.loads(self.shell(f"{line} --json -", status=3).stdout)["cases"]
        self.assertIn("fit with --checkpoint none", case["reason"])
        self.shell(f"{line} --checkpoint none --checks step")

    def test_nesting(self):
        self.assert_refused("64 deep", "run input", '{"a":' + "[" * 100_000)
        for opening in ("x=$(", "if a; then ", "( ", "x=${a:-"):
            self.assert_refused("64 deep", "run --from input", opening * 100_000)
        self.assert_refused("64 deep", "run --from input.yaml", "a: [" * 100_000)
        self.assert_refused("64 deep", "run --from input.json", '{"a":' * 100_000)

    def test_what_expands(self):
        laughs = "a0: &a0 [x, x]\n" + "".join(
            f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)
        )
        self.assert_refused("expands to more than", "run --from input.yaml", laughs)
        self.assert_refused("expands to more than", "run --from input", "a=xx\n" + "a=$a$a\n" * 60)
        calls = (
            "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(50)) + "f50"
        )
        self.assert_refused("expands to more than", "run --from input", calls)
        self.assert_refused("256 deep", "run --from input", "f() { f; }\nf")
        self.assert_refused("deep", "run --from input", "source input")

    def test_counts(self):
        self.assert_refused("1,000,000 tensors", "run --model 1000001*2")
        self.assert_refused(
            "1,000,000 tensors", "run --model llama:layers=99999999+hidden=8+ffn=8+heads=1+vocab=8"
        )
        self.assert_refused("16 dimensions", "run --model 900000*" + "1x" * 5000 + "1")
        self.assert_refused("2^48", "run --model 99999999x99999999")
        self.assert_refused("131,072", "plan --world 131073")
        self.assert_refused("131,072", "plan --tp 1024 --dp 1024")
        self.assert_refused("1,024", "run --dp 2048")
        seeds = list(range(1000))
        for suite in (
            {"seed": seeds, "lr": seeds},
            {"seed": seeds, "cases": [{"lr": n} for n in range(101)]},
        ):
            self.assert_refused("100,000 cases", "run input", json.dumps(suite))
        self.assert_refused(
            "100,000 values", "run input", json.dumps({"seed": list(range(500_000))})
        )
        header = json.dumps(dict.fromkeys(range(1_000_002), 0)).encode()
        self.assert_refused(
            "million keys", "run --model input", struct.pack("<Q", len(header)) + header
        )

    def test_patterns(self):
        self.assert_refused("1,000 characters", "run --frozen-params " + "a" * 1001)
        self.assert_refused("too large", "run --frozen-params 'regex:" + r"\pL{1000}" * 20 + "'")
        self.assert_refused("16,384 characters", "run --frozen-params " + "a," * 9000)
