#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace optbench::verify {
namespace {

// A setting may have been rounded to fp32, as a tensor lr is.
constexpr double kSameSetting = 0x1p-22;

class AskedSettingsCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    for (const subject::AskedSetting& setting : source_.file()->asked) {
      const bool is_shown = std::ranges::any_of(setting.found, [&](double value) {
        return std::fabs(value - setting.value) <= kSameSetting * std::fabs(setting.value);
      });
      // A schedule may move a setting, so one step of a launch that shows it is enough.
      Shown& shown = settings_
                         .try_emplace({source_.file()->launch, setting.name},
                                      Shown{setting, header.iteration, header.rank})
                         .first->second;
      shown.is_shown = shown.is_shown || is_shown;
    }
  }

  void conclude(Findings& findings) const override {
    if (!settings_.empty()) findings.checked.emplace_back("the trainer's configuration");
    for (const auto& entry : settings_) {
      const auto& [setting, step, rank, is_shown] = entry.second;
      if (is_shown || setting.found.empty()) continue;
      faults_.add({"settings",
                   Allowable::unused_settings,
                   fmt::format("the step does not show {}", setting.name),
                   fmt::format("it is {:g}, and the step has {:g}", setting.value,
                               fmt::join(setting.found, " and ")),
                   {step, rank, "", 0, setting.name, setting.value, setting.found.back()}});
    }
  }

 private:
  struct Shown {
    subject::AskedSetting setting;  // as the first step has it
    int64_t step = 0;
    int rank = 0;
    bool is_shown = false;
  };

  std::map<std::pair<int64_t, std::string>, Shown> settings_;  // by launch and name
};

}  // namespace

void add_asked_settings_check(CheckSet& set) { set.add_for_job<AskedSettingsCheck>(); }

}  // namespace optbench::verify
