#include "lib/step/trace/job_log.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include "lib/comm/mesh.h"
#include "lib/core/errors.h"
#include "lib/core/io/file.h"
#include "lib/core/text.h"
#include "lib/step/trace/job_facts.h"

namespace optbench::subject {
namespace {

constexpr size_t kMostLogBytes = size_t{2} << 30;
constexpr int64_t kLatestWatch = int64_t{1} << 53;

void read_log_head(const Json& line, Launch& launch) {
  if (line.value("format", Json()) != "optbench-log" || line.value("version", Json()) != 1)
    throw InputError("it is not version 1 of the recorder's log");
  launch.first_step = count_at(line, "first_step", std::nullopt);
  launch.world_size = static_cast<int>(count_at(line, "world_size", 1, comm::kMaxRanks));
  launch.start = count_at(line, "start");
  // The logs are read in the order of their ranks, so the lowest rank's id counts.
  if (launch.watch == 0) launch.watch = count_at(line, "watch", 0, kLatestWatch);
  if (line.contains("error")) launch.errors.push_back(line["error"]);
}

// A line has only the values that differ from the line before.
void read_logged_step(const Json& line, Launch& launch) {
  LoggedStep step = launch.steps.empty() ? LoggedStep{} : launch.steps.back();
  const int64_t number = count_at(line, "step", std::nullopt);
  if (number <= step.step) throw InputError("its steps must ascend");
  step.step = number;
  step.skipped = flag_at(line, "skipped", false);
  step.loss_scale = number_at(line, "loss_scale", step.loss_scale);
  if (line.contains("lr")) step.lr = numbers_at(line, "lr");
  launch.steps.push_back(std::move(step));
  launch.successor.reset();
}

void read_event(const Json& line, bool has_steps, Launch& launch) {
  if (line["event"] == "error") launch.errors.push_back(line.value("text", ""));
  if (line["event"] == "other optimizer" && has_steps && !launch.successor)
    launch.successor = {line.value("name", ""), flag_at(line, "is_alike", false),
                        count_at(line, "count")};
}

// Only rank 0 logs its steps. A last line with no newline was cut short by a kill, and is ignored.
void read_log(const std::filesystem::path& path, bool has_steps, Launch& launch) {
  const std::string text = read_text(path, kMostLogBytes);
  int64_t number = 0;
  const auto located = [&](std::string_view cause) {
    return InputError(fmt::format("{}: line {}: {}", printable(path.string()), number, cause));
  };
  try {
    for (size_t begin = 0, end = text.find('\n'); end != std::string::npos;
         begin = end + 1, end = text.find('\n', begin)) {
      ++number;
      const Json line =
          parse_json_object(std::string_view(text).substr(begin, end - begin), "not JSON");
      if (number == 1) {
        read_log_head(line, launch);
      } else if (line.contains("event")) {
        read_event(line, has_steps, launch);
      } else if (has_steps) {
        read_logged_step(line, launch);
      }
    }
  } catch (const InputError& error) {
    throw located(error.what());
  } catch (const Json::exception& error) {
    throw located(cause_of(error));
  }
}

int rank_in(const std::string& digits) {
  return static_cast<int>(parse_unsigned(digits).value_or(0));
}

// By launch number and rank.
std::map<std::pair<int64_t, int>, std::filesystem::path> logs_in(
    const std::filesystem::path& folder) {
  static const RE2 pattern(R"(log-(\d{1,9})(?:\.rank-(\d{1,6}))?\.jsonl)");
  std::map<std::pair<int64_t, int>, std::filesystem::path> logs;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    std::string number;
    std::string rank;
    if (RE2::FullMatch(entry.path().filename().string(), pattern, &number, &rank))
      logs[{parse_unsigned(number).value(), rank_in(rank)}] = entry.path();
  }
  return logs;
}

}  // namespace

bool has_logs(const std::filesystem::path& folder) { return !logs_in(folder).empty(); }

std::vector<Launch> launches_in(const std::filesystem::path& folder) {
  std::map<int64_t, Launch> by_number;
  for (const auto& [key, path] : logs_in(folder))
    read_log(path, key.second == 0, by_number[key.first]);
  std::vector<Launch> launches;
  for (auto& [number, launch] : by_number) {
    if (launch.first_step == 0) continue;
    if (!launches.empty() && launch.first_step <= launches.back().first_step)
      throw InputError(fmt::format("{}: log {} does not begin after the one before it",
                                   printable(folder.string()), number));
    launches.push_back(std::move(launch));
  }
  return launches;
}

std::vector<JobEvent> states_in(const std::filesystem::path& folder) {
  using Kind = JobEvent::Kind;
  static const RE2 pattern(
      R"(state-(\d{1,14})-(save|end|load|start)(?:\.rank-(\d{1,6}))?\.safetensors)");
  static const std::map<std::string, Kind> kinds{
      {"save", Kind::save}, {"end", Kind::end}, {"load", Kind::load}, {"start", Kind::start}};
  std::map<std::pair<int64_t, Kind>, std::map<int, std::filesystem::path>> files;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    std::string step;
    std::string kind;
    std::string rank;
    if (RE2::FullMatch(entry.path().filename().string(), pattern, &step, &kind, &rank))
      files[{parse_unsigned(step).value(), kinds.at(kind)}][rank_in(rank)] = entry.path();
  }
  std::vector<JobEvent> states;
  states.reserve(files.size());
  for (auto& [key, ranks] : files) states.push_back({key.first, key.second, std::move(ranks)});
  return states;
}

}  // namespace optbench::subject
