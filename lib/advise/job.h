// The training job that advice is asked for, put together from flags, a recipe and the evidence.
#pragma once

#include "lib/advise/families.h"
#include "lib/suite/selection.h"

namespace optbench::advise {

class Job {
 public:
  // Flags win over the request's recipe, and that over the evidence. Throws InputError.
  Job(const suite::Request& request, Evidence given);

  // The job with other formats, on one rank. Throws InputError if they are impossible for it.
  suite::CaseConfig config_with(const suite::AxisValues& formats) const;
  // The optimizer's state for each trained weight, under those formats. Throws likewise.
  double state_bytes_per_param(const suite::AxisValues& formats) const;
  // The state of the fullest rank of the job's own layout, as `plan` counts it.
  size_t state_bytes_on_rank(const suite::AxisValues& formats) const;

  // The values of the axes that say how the job stores its state now.
  suite::AxisValues present_formats() const;
  // Why narrow weights with no lossless master cannot be judged; empty if they can.
  std::string obstacle_to_narrow_weights() const;

  Evidence evidence;
  suite::AxisValues values;  // of every axis
  suite::CaseConfig config;
  double lr = 0;  // the lowest of the groups' peak rates; 0 if that is not known
  // The length of a probe; 0 if the rule's horizon is too long for one.
  int64_t steps = 0;
  std::vector<Family> families;  // empty if no tensor's rule is known
  int64_t elements = 0;          // of all families
  std::vector<std::string> notes;

 private:
  void assign_rules(bool is_rule_given);
  void find_steps_and_families();
  suite::CaseConfig with_own_rules(const suite::AxisValues& all) const;

  std::vector<suite::RuleChoice> rule_choices_;  // that give each tensor the rule that it had
  // One of each set of trained tensors that are stored alike, and how many each set has.
  workload::Model distinct_;
  std::vector<int64_t> copies_;
};

}  // namespace optbench::advise
