"""The schemas of traces and of `diff`'s results describe all that the samples hold."""

import json
import re
import struct
from pathlib import Path
from typing import Any

import jsonschema
from harness import ROOT, CommandTest

DATA = ROOT / "tests/data"
NOT_FINITE = ("inf", "-inf", "nan")


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """The schemas admit later releases' keys. Here a key that they do not describe must fail."""
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def schema_named(name: str) -> dict[str, Any]:
    return json.loads((ROOT / f"docs/{name}.schema.json").read_text(), object_hook=closed)


TRACE = schema_named("trace")
RULES = TRACE["$defs"]["rules"]["$defs"]
STEP_KEYS = TRACE["$defs"]["step"]["properties"]


def validate(value: Any, definition: str) -> None:
    jsonschema.Draft202012Validator(TRACE | {"$ref": f"#/$defs/{definition}"}).validate(value)


def metadata_of(path: Path, keys: dict[str, Any]) -> dict[str, Any]:
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    return {
        key: text if keys[key].get("type") == "string" or text in NOT_FINITE else json.loads(text)
        for key, text in json.loads(data[8 : 8 + length])["__metadata__"].items()
    }


def validate_trace_file(path: Path) -> str:
    """Gives the kind of the file."""
    kind = path.name.partition("-")[0]
    if kind == "log":
        for line in path.read_text().splitlines():
            validate(json.loads(line), "log_line")
    elif kind == "passes":
        validate(metadata_of(path, TRACE["$defs"]["passes"]["properties"]), kind)
    else:
        metadata = metadata_of(path, STEP_KEYS)
        validate(metadata, kind)
        for group in metadata["groups"]:
            validate(group, f"rules/$defs/{group.get('optimizer', metadata['optimizer'])}")
    return kind


class TraceSchemas(CommandTest):
    def test_every_stored_trace_fits(self) -> None:
        kinds = set()
        for path in sorted(DATA.glob("traces/*/*")):
            with self.subTest(path=path):
                kinds.add(validate_trace_file(path))
        self.assertEqual(kinds, {"step", "state", "passes", "log"})

    def test_it_has_every_key_that_the_reader_knows(self) -> None:
        source = (ROOT / "lib/step/trace/trace_file.cpp").read_text()
        for constant, definition in (("kMetadataKeys", "step"), ("kTensorKeys", "tensor")):
            known = re.findall(r"\w+", source.partition(f"{constant} =")[2].partition(";")[0])
            self.assertCountEqual(TRACE["$defs"][definition]["properties"], known)

    def test_it_has_every_setting_and_moment_of_every_rule(self) -> None:
        specs = list((ROOT / "tools/python/optbench/rules").glob("*.json"))
        self.assertCountEqual(RULES, [path.stem for path in specs])
        for path in specs:
            spec, described = json.loads(path.read_text()), RULES[path.stem]
            keys = {field.get("key", field["name"]) for field in spec["fields"]}
            self.assertCountEqual(described["properties"], keys)
            for slot in spec["slots"]:
                self.assertIn(slot["name"], described["description"])

    def test_the_results_of_diff_fit(self) -> None:
        for name in ("diff", "checkpoint-diff"):
            sample = json.loads((DATA / f"{name}-v1.json").read_text())
            jsonschema.validate(sample, schema_named(name))
        traces = DATA / "traces"
        for other, status in (("ok-float-betas", 0), ("bad-step-stuck-at-256", 1)):
            places = traces / "ok-float-betas", traces / other
            done = self.optbench("diff", *places, "--json", "-", status=status)
            jsonschema.validate(json.loads(done.stdout), schema_named("diff"))
