// libFuzzer's way into the readers of users' files; OPTBENCH_READER names which. An InputError is
// the right answer to bad bytes, so a finding is any other exception, a sanitizer's report or a
// limit.
#include <cstdlib>
#include <fstream>
#include <map>

#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/io/json.h"
#include "lib/core/temporary_folder.h"
#include "lib/import/importer.h"
#include "lib/optim/progress_metadata.h"
#include "lib/report/export/exports.h"
#include "lib/report/gate/comparison.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/run/trace_case.h"
#include "lib/subject/checkpoint/own_checkpoint.h"
#include "lib/suite/selection.h"
#include "lib/verify/checkpoint/health.h"
#include "lib/workload/weights.h"
#include "tests/support/rank_model.h"

namespace optbench::test {
namespace {

namespace fs = std::filesystem;

const fs::path& scratch() {
  static const TemporaryFolder folder;
  return folder.path();
}

fs::path saved_as(const char* name, const std::string& bytes) {
  std::ofstream(scratch() / name, std::ios::binary) << bytes;
  return scratch() / name;
}

// Few mutations of a container keep its lengths right, so a bare header gets those and its data.
std::string as_container(const std::string& input) {
  if (!input.starts_with('{')) return input;
  uint64_t end = 0;
  for (const Json& entry : parse_json(input, "")) {
    const Json range = entry.is_object() ? entry.value("data_offsets", Json()) : Json();
    if (range.is_array() && range.size() == 2 && range[1].is_number_unsigned())
      end = std::max(end, range[1].get<uint64_t>());
  }
  const uint64_t length = input.size();
  std::string bytes = std::string(reinterpret_cast<const char*>(&length), sizeof length) + input;
  for (uint64_t at = 0; at < std::min<uint64_t>(end, 1 << 16); ++at)
    bytes += static_cast<char>(0x30 + at % 13);
  return bytes;
}

void read_safetensors(const std::string& input) {
  const workload::Model model =
      workload::load_model(saved_as("model.safetensors", as_container(input)));
  for (const workload::TensorSpec& tensor : model.tensors) {
    std::vector<float> values(static_cast<size_t>(element_count(tensor.shape)));
    tensor.file->read_floats(tensor.file->tensors().at(tensor.name), 0, values);
  }
}

void read_config(const std::string& input) {
  const bool is_index = input.find("weight_map") != std::string::npos;
  workload::load_model(saved_as(is_index ? "model.safetensors.index.json" : "config.json", input));
}

void read_trace(const std::string& input) {
  static ThreadPool pool(1);
  saved_as("step-000001.safetensors", as_container(input));
  const subject::Trace trace(scratch(), {});
  run::check_trace(run::case_of(trace), trace, {true}, "", pool);
}

// As the log of a launch that restarts the sample job.
void read_log(const std::string& input) {
  static ThreadPool pool(1);
  std::filesystem::copy(
      OPTBENCH_TEST_DATA "/traces/recorder-restart", scratch(),
      std::filesystem::copy_options::recursive | std::filesystem::copy_options::skip_existing);
  saved_as("log-002.jsonl", input);
  const subject::Trace trace(scratch(), {});
  run::check_trace(run::case_of(trace), trace, {}, "", pool);
}

// As one rank's passes of a step of the sample job.
void read_passes(const std::string& input) {
  static ThreadPool pool(1);
  std::filesystem::copy(
      OPTBENCH_TEST_DATA "/traces/recorder-passes", scratch(),
      std::filesystem::copy_options::recursive | std::filesystem::copy_options::skip_existing);
  saved_as("passes-000002.rank-1.safetensors", as_container(input));
  const subject::Trace trace(scratch(), {});
  run::check_trace(run::case_of(trace), trace, {}, "", pool);
}

// The optimizer that saved the sample of a sharded checkpoint, on one rank.
void with_optimizer(const std::function<void(RankModel&)>& load) {
  comm::run_on_threads(1, [&](const comm::Group& world) {
    RankModel model(
        world, {},
        {.formats = {.exp_avg = DType::bf16, .rounding = Rounding::stochastic}, .seed = 5});
    try {
      load(model);
      model.step();
    } catch (const InputError&) {
      return;
    }
  });
}

// A checksum would stop every mutation, so it goes on past one.
void read_checkpoint(const std::string& input) {
  const fs::path path = saved_as("checkpoint.safetensors", as_container(input));
  std::array<float, 8> weights{};
  std::array<float, 8> gradient{1};
  optim::Optimizer optimizer(
      backend::make_cpu_backend({1, ""}),
      {{.name = "w", .shape = {8}, .data = weights.data(), .grad = gradient.data()}}, {{}},
      {.formats = {.exp_avg = DType::fp8},
       .step = {.loss_scaling = {.scale = 4, .dynamic = true}}});
  if (input.empty()) {
    optimizer.step();
    if (const char* seed = std::getenv("OPTBENCH_SAVE_CHECKPOINT"))
      optimizer.save_parameter_state(seed);
  }
  try {
    optimizer.load_parameter_state(path);
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find("checksum") == std::string_view::npos) throw;
  }
  const SafetensorsReader file(path);
  optim::StateDict state;
  try {
    state.progress = optim::progress_from(file.metadata());
  } catch (const Json::exception&) {
    return;
  }
  for (const auto& [name, tensor] : file.tensors()) {
    optim::RawArray& array =
        state.arrays[name] = {tensor.dtype, tensor.shape, std::vector<std::byte>(tensor.bytes)};
    file.read_bytes(tensor, 0, array.bytes);
  }
  optimizer.load_state_dict(state);
  optimizer.step();
}

// The input is the manifest's content, which gets its checksum here.
void read_manifest(const std::string& input) {
  fs::copy(fs::path(OPTBENCH_TEST_DATA) / "sharded-checkpoint-v1", scratch(),
           fs::copy_options::recursive | fs::copy_options::skip_existing);
  const Json content = parse_json(input, "");
  const std::string text = content.dump();
  Hasher hash;
  hash.add(std::as_bytes(std::span(text)));
  saved_as("checkpoint.json", Json{{"format", "optbench-sharded-checkpoint"},
                                   {"version", 1},
                                   {"checksum", hash.hex()},
                                   {"content", content}}
                                  .dump());
  ThreadPool pool(1);
  verify::Findings findings;
  verify::check_health(*subject::open_own_checkpoint(scratch()), {}, pool, findings);
  with_optimizer([](RankModel& model) { model.optimizer.load_checkpoint(scratch()); });
}

// Planning is the work that was asked for, and not reading, so it is done for one small case.
void read_suite(const std::string& input) {
  suite::Request request{
      {saved_as("suite.jsonc", input)}, {{"model", {"8x8"}}, {"grads", {"gaussian"}}}, {}};
  const suite::Suite loaded = suite::load_suite(request.suites[0]);
  for (const auto& lists : {loaded.shared, loaded.products.front()}) {
    for (const auto& [axis, values] : lists)
      request.flags.emplace(axis, std::vector{values.back()});
  }
  request.suites.clear();
  suite::select_cases(request);
}

void read_recipe(const char* name, const std::string& input) {
  suite::Selection selection;
  for (const bool is_planned : {false, true}) {
    selection.recipe =
        importer::with_imported_recipe({}, {saved_as(name, input)}, is_planned).recipe;
    report::recipe_text(selection);
  }
}

void read_report(const std::string& input) {
  const report::SavedReport saved(report::read_document(saved_as("report.json", input)), "");
  report::compare_reports(saved, saved, {});
  report::junit_xml(saved);
  report::csv_table(saved);
  report::html_page(saved);
}

void read(const std::string& input) {
  static const std::map<std::string, void (*)(const std::string&)> readers{
      {"safetensors", &read_safetensors},
      {"config", &read_config},
      {"trace", &read_trace},
      {"log", &read_log},
      {"passes", &read_passes},
      {"checkpoint", &read_checkpoint},
      {"manifest", &read_manifest},
      {"suite", &read_suite},
      {"report", &read_report},
      {"script", [](const std::string& text) { read_recipe("train.sh", text); }},
      {"toml", [](const std::string& text) { read_recipe("recipe.toml", text); }},
      {"recipe", [](const std::string& text) {
         read_recipe(text.starts_with('{') ? "recipe.json" : "recipe.yaml", text);
       }}};
  const char* name = std::getenv("OPTBENCH_READER");
  try {
    readers.at(name == nullptr ? "" : name)(input);
  } catch (const InputError&) {
    return;
  }
}

}  // namespace
}  // namespace optbench::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  optbench::test::read({data, size});
  return 0;
}
