// The formats that the benchmarks time, on GPT-2's tensors with random weights and gradients.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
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

// Seconds of a step, and of the roofline's turn just before it.
struct Round {
  double step;
  double roofline;
};

// Times rounds until `state` has enough, and reports the quartiles of their ratios. The step moves
// `traffic_share` of the roofline's `roofline_bytes`.
void measure_rounds(benchmark::State& state, double roofline_bytes, double traffic_share,
                    const std::function<Round()>& time_round);

}  // namespace optbench::benchmarks
