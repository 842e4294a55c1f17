#pragma once

#include "lib/subject/drive/live_run.h"

namespace optbench::subject {

// Drives a subject that holds the whole model, and is given the logical gradient.
class OneRankRun final : public LiveRun {
 public:
  OneRankRun(const RunLayout& layout, RunSettings recipe, const Workload& workload,
             Subject& subject, ThreadPool& pool);

  SettingsAudit settings_audit() const override { return subject_.settings_audit(); }

 private:
  void take_step(StepHeader& header) override;
  const StateReader* resumed() const override { return resumed_.get(); }

  void write_weights(bool negated);
  void step_with_copy(StepHeader& header);
  void feed(const StepHeader& header, Subject& subject);

  Subject& subject_;
  std::unique_ptr<Subject> resumed_;
};

}  // namespace optbench::subject
