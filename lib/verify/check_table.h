// The checks by name, in the order that reports list them.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::verify {

struct CheckEntry {
  std::string_view name;
  std::string_view kind;  // "bitwise", "bound" or "tolerance"; a result may loosen the first
  // The norm and the first loss precede the update, and resume and replicas compare the subject
  // with itself, so those alone are no verdict.
  bool sees_update;
  std::string_view needs;  // empty if it always applies
  std::string_view topic;  // as the last lines of a run name it
};

inline constexpr std::array<CheckEntry, 11> kChecks{{
    {"reference", "bitwise", true, "", "the reference's bits"},
    {"fp32", "bitwise", true, "fp32 gradients and lossless state", "FP32's bits"},
    {"step", "bound", true, "", "update"},
    {"rounding", "tolerance", false, "stochastic rounding to an unscaled format", "rounding noise"},
    {"drift", "tolerance", true, "", "drift"},
    {"grad_norm", "tolerance", false, "", "gradient norm"},
    {"loss", "tolerance", false, "--grads backprop", "first loss"},
    {"convergence", "tolerance", true, "--grads backprop and --max-loss-gap", "convergence"},
    {"resume", "bitwise", false,
     "two steps and a --checkpoint, which auto omits past 2^24 elements",
     "continuity of the state"},
    {"topology", "bitwise", true, "several ranks or --use-distributed-optimizer", "topology"},
    {"replicas", "bitwise", false, "ranks that hold the same values", "replicas"},
}};

// `movement`, `finite` and `settings` are on wherever they apply, whatever --checks says.
inline constexpr CheckEntry kAlwaysOn{"", "bitwise", false, "", ""};

inline size_t position_of(std::string_view name) {
  size_t position = 0;
  while (position < kChecks.size() && kChecks.at(position).name != name) ++position;
  return position;
}

inline const CheckEntry& check_named(std::string_view name) {
  return position_of(name) < kChecks.size() ? kChecks.at(position_of(name)) : kAlwaysOn;
}

inline std::vector<std::string> check_names() {
  std::vector<std::string> names;
  names.reserve(kChecks.size());
  for (const CheckEntry& entry : kChecks) names.emplace_back(entry.name);
  return names;
}

}  // namespace optbench::verify
