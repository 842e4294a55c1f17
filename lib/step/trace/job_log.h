// What the recorder writes beside its step files: a log of each launch, and fingerprints of the
// state. docs/trace.schema.json describes both.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace optbench::subject {

struct LoggedStep {
  int64_t step = 0;
  bool skipped = false;
  double loss_scale = 1;
  std::vector<double> lr;  // one for each of the first few groups
};

// An unrecorded optimizer that took over the tensors after a launch's last step.
struct Successor {
  std::string name;
  bool is_alike = false;  // it has the same class and tensors as the recorded optimizer
  int64_t count = 0;      // its step count after its first step
};

// The life of one recorder. A job that is restarted has several.
struct Launch {
  int64_t first_step = 0;
  int world_size = 1;
  int64_t start = 0;  // the updates that the user says the job made before this launch
  int64_t watch = 0;  // the id of the `optbench watch` that ran it, if one did; later is higher
  std::vector<LoggedStep> steps;
  std::optional<Successor> successor;
  std::vector<std::string> errors;  // the recorder's own errors, on any rank
};

// A moment of a job at which its state was written down.
struct JobEvent {
  // Moments with the same `step` happen in this order.
  enum class Kind : uint8_t { step, save, end, load, start };

  int64_t step = 0;  // the last step attempted before this moment
  Kind kind = Kind::step;
  std::map<int, std::filesystem::path> files;  // by rank

  bool resumes() const { return kind == Kind::load || kind == Kind::start; }
  // A step of the launch that this moment belongs to; a start precedes its launch's first step.
  int64_t step_in_launch() const { return kind == Kind::start ? step + 1 : step; }
};

// Both return their results in order, and throw InputError, naming the file, if one is malformed.
std::vector<Launch> launches_in(const std::filesystem::path& folder);
std::vector<JobEvent> states_in(const std::filesystem::path& folder);

// Whether the folder has a log, even an empty one. It reads none.
bool has_logs(const std::filesystem::path& folder);

}  // namespace optbench::subject
