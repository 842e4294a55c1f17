"""Files as people save them give the same result as clean ones."""

import json
import pickle
import shlex
import sys
import zipfile

from harness import ROOT, SMALL, CommandTest, safetensors_bytes

CONFIG = (ROOT / "tests/data/configs/nested.json").read_text()
SUITE = """{
"name": "s",
"lr": 1e-4,
"moment_dtype": ["bf16"],
"exp_avg_dtype": "fp8",
"amsgrad": true
}"""


def encodings(text):
    windows = text.replace("\n", "\r\n")
    return [
        windows.encode(),
        text.encode("utf-8-sig"),
        windows.encode("utf-16"),
        ("\ufeff" + text).encode("utf-16-be"),
        text.encode("utf-16-le"),
        text.replace("\n", "\r").encode(),
    ]


class SavedFiles(CommandTest):
    def output_for(self, data, name, *arguments, status=0):
        path = self.folder / "déjà vu" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        done = self.optbench(*arguments, path, status=status)
        return done.stdout + done.stderr

    def assert_alike(self, clean, others, name, *arguments):
        expected = self.output_for(clean, name, *arguments)
        for data in [*encodings(clean), *others]:
            self.assertEqual(self.output_for(data, name, *arguments), expected, data)

    def test_suites(self):
        changes = [
            ("{", "// é 😀\n{ /* , ] */"),
            ("true", "true,"),
            ('"bf16"]', '"bf16", // last\n]'),
            ('["bf16"]', '"BF16"'),
            ("bf16", "torch.bfloat16"),
            ("bf16", "BFloat16"),
            ("fp8", "uint8"),
            ("1e-4", '"1e-4"'),
            ("true", '"True"'),
            ('"lr"', '"LR"'),
            ('"name"', '"Version": "1", "decoupled-lr": null, "NAME"'),
        ]
        others = [SUITE.replace(*change) for change in changes]
        self.assert_alike(SUITE, [*others, b"// caf\xe9\n" + SUITE.encode()], "s.json", "list")

    def test_a_suites_mistakes_are_named(self):
        for text, words in [
            ('{"lr": 1, "LR": 2}', "'lr' appears twice"),
            ('{"lr": 1, "learning_rate": 2}', "lr is given twice"),
            ('{"wieght_decay": 1}', "did you mean 'weight_decay'"),
            ('{"lr": [1,,]}', "line 1"),
            ('{"lr": [,]}', "line 1"),
            ('{"lr": NaN}', "'nan' is not a number"),
            ('{\n# a note\n"lr": 1}', "line 2: a comment in JSON starts with //"),
            ('{"name": "é"}'.encode("latin-1"), "save it as UTF-8"),
            (b"\xff\xfe{\x00\x00\xd8", "UTF-16"),
        ]:
            self.assertIn(words, self.output_for(text, "s.json", "list", status=2), text)

    def test_model_configs(self):
        flat = json.loads(CONFIG)["text_config"] | {"vision_config": {}}
        others = [
            json.dumps(flat),
            json.dumps(flat | {"head_dims": [1, 2]}),
            json.dumps({key.upper(): str(value) for key, value in flat.items()}),
            json.dumps(
                flat | {"hidden_size": 16.0, "limit": [0, float("inf")], "rope": float("nan")}
            ),
        ]
        self.assert_alike(CONFIG, others, "config.json", "plan", "--tp", "2", "--model")

    def test_recipes(self):
        for path in (ROOT / "examples/recipes").iterdir():
            self.assert_alike(path.read_text(), [], path.name, "list", "--from")

    def test_reports(self):
        text = (ROOT / "results/baselines/quick.json").read_text()
        self.assert_alike(text, [], "report.json", "report")


class ModelFolders(CommandTest):
    weights = safetensors_bytes({"encoder.block.0.mix.weight": [0.5] * 8})

    def elements(self, model):
        return self.report(*SMALL[2:], "--model", model)["cases"][0]["metrics"]["elements"]

    def test_a_cache_of_links_with_an_unknown_architecture(self):
        cache = self.folder / "models--org--é x"
        snapshot = cache / "snapshots/abc"
        for folder in (snapshot, cache / "blobs", cache / "refs"):
            folder.mkdir(parents=True)
        (cache / "refs/main").write_text("abc")
        index = json.dumps({"weight_map": {"encoder.block.0.mix.weight": "./part.safetensors"}})
        files = {
            "part.safetensors": self.weights,
            "model.safetensors.index.json": index.encode("utf-16"),
        }
        for number, (name, data) in enumerate(
            (files | {"config.json": b'{"model_type": "novel"}'}).items()
        ):
            (cache / f"blobs/{number}").write_bytes(data)
            (snapshot / name).symlink_to(f"../../blobs/{number}")
        self.assertEqual([self.elements(path) for path in (cache, snapshot)], [8, 8])

    def test_a_config_that_is_not_built_in_says_what_to_install(self):
        (self.folder / "config.json").write_text('{"model_type": "t5"}')
        bare = self.folder / "bare"
        bare.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$@"\n')
        bare.chmod(0o755)
        for command in ("plan", "list", "run", "advise"):
            for python, words in ((bare, "lacks torch and transformers"), ("./none", "cannot run")):
                done = self.optbench(command, "--model", ".", "--subject-python", python, status=2)
                refusal = " ".join(done.stderr.split())
                self.assertIn(words, refusal)
                self.assertIn("pip install torch transformers", refusal)
                self.assertIn("give its safetensors or their folder", refusal)

    def test_an_index_stays_in_its_folder(self):
        (self.folder / "model").mkdir()
        (self.folder / "a.safetensors").write_bytes(self.weights)
        for path in (
            "../a.safetensors",
            "x/../../a.safetensors",
            str(self.folder / "a.safetensors"),
        ):
            index = {"weight_map": {"encoder.block.0.mix.weight": path}}
            (self.folder / "model/model.safetensors.index.json").write_text(json.dumps(index))
            self.assertIn("same folder", self.optbench("list", "--model", "model", status=2).stderr)

    def test_a_pickle_is_refused_whatever_its_name(self):
        (self.folder / "model").mkdir()
        (self.folder / "model/config.json").write_text(CONFIG)
        for name in ("model/pytorch_model.bin", "bare.safetensors", "bare.json"):
            (self.folder / name).write_bytes(pickle.dumps({"weight": [0.5] * 8}))
        with zipfile.ZipFile(self.folder / "zipped", "w") as archive:
            archive.writestr("data.pkl", b"")
        for name, words in [
            ("model", "save_file"),
            ("model/pytorch_model.bin", "save_file"),
            ("bare.safetensors", "not a safetensors file"),
            ("zipped", "a pickle must be converted"),
            ("bare.json", "not UTF-8"),
        ]:
            self.assertIn(words, self.optbench("list", "--model", name, status=2).stderr, name)
        self.assertGreater(self.elements("model/config.json"), 0)
