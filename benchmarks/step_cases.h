// The formats that the benchmarks time, on GPT-2's tensors with random weights and gradients.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lib/optim/optimizer.h"

namespace optbench::benchmarks {

struct StepCase {
  std::string name;
  Precision precision;
  bool clips = false;
  Hyperparameters rule = {};
};

const std::vector<StepCase>& step_cases();

// The least that a step must read and write for each element, with one pass for the update.
double bytes_per_element(const StepCase& step);

class Gpt2Step {
 public:
  Gpt2Step(const std::shared_ptr<backend::Backend>& backend, const StepCase& step);

  int64_t elements() const { return elements_; }
  optim::Optimizer& optimizer() { return *optimizer_; }

 private:
  int64_t elements_ = 0;
  std::vector<Memory> buffers_;
  std::unique_ptr<optim::Optimizer> optimizer_;
};

// The value that `share` of the samples are below.
double quantile(std::vector<double> samples, double share);

}  // namespace optbench::benchmarks
