// An optimizer under test.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "lib/step/step.h"
#include "lib/subject/python/code_stamps.h"
#include "lib/subject/step_times.h"

namespace optbench::subject {

struct SubjectDescription {
  std::string subject;
  std::string backend;
  std::string device;
  std::string isa;
  std::string communicator = "none";
  // The files that a Python subject has imported. The list grows, since a step may import more.
  std::shared_ptr<const CodeStamps> code = nullptr;
};

class StateReader {
 public:
  virtual ~StateReader() = default;

  // Reads one slot of a tensor from element `begin` on, decoded to fp32 and with any scale removed.
  virtual void read_state(size_t tensor, Slot slot, int64_t begin,
                          std::span<float> values) const = 0;
};

// What a trainer knows when it takes a step.
struct StepSettings {
  std::vector<Hyperparameters> groups;  // after any schedule and multipliers
  double max_norm = 0;                  // 0: no clipping
  double loss_scale = 1;                // the factor that the gradients carry
};

// Writes a step's gradients, and gives the loss if the workload has one.
using Closure = std::function<std::optional<double>()>;

// Gives all of a tensor's weights.
using WeightsOf = std::function<std::vector<float>(size_t tensor)>;

// Values pass as fp32 that the tensor's dtype holds exactly (for an FP8 parameter, bf16). The
// functions that take a tensor are called from several threads, for ranges that do not overlap.
class Subject : public StateReader {
 public:
  virtual SubjectDescription describe() const = 0;
  virtual void write_weights(size_t tensor, int64_t begin, std::span<const float> values) = 0;
  // Called once, after all weights are written.
  virtual void start() = 0;
  virtual void write_gradient(size_t tensor, int64_t begin, std::span<const float> values) = 0;
  // Called before each step, for a subject that has no schedule or scaler of its own.
  virtual void set_settings(const StepSettings& /*settings*/) {}
  // Drops the last gradients, calls `closure`, and steps. A tensor to which the closure writes no
  // gradient is not updated.
  virtual StepReport step(const Closure& closure) = 0;
  // Resets the masters: to the weights last written, or if `weights` is set, to those.
  virtual void reload(const WeightsOf& weights) = 0;
  // Saves its state, and loads it into a fresh optimizer.
  virtual std::unique_ptr<Subject> resumed_copy() const = 0;
  // For a subject that keeps settings of its own: whether it and its resumed copies kept those
  // given.
  virtual SettingsAudit settings_audit() const { return {}; }
  // For bench: steps once more, with the last gradients and settings, and times that. Empty if it
  // cannot.
  virtual std::optional<StepTimes> repeat_step() { return std::nullopt; }
  // For bench, after repeat_step: the memory that the subject uses, if it lives in another process.
  virtual std::optional<MemoryUse> memory_elsewhere() { return std::nullopt; }
};

}  // namespace optbench::subject
