// Synthetic gradients. docs/suites.md describes each pattern.
#pragma once

#include <cstdint>
#include <span>

#include "lib/workload/gradient_source.h"
#include "lib/workload/model.h"

namespace optbench::workload {

enum class GradientPattern : uint8_t {
  gaussian,
  uniform,
  wide,
  decaying,
  sparse,
  spiky,
  noise,
  zeros,
  subnormal,
  ties,
  huge,
  nonfinite,
};

// A function of its arguments alone: any run of elements can be made again, on any thread.
class Gradients final : public GradientSource {
 public:
  Gradients(const Model& model, GradientPattern pattern, uint64_t seed, int64_t iterations);

  void fill(int64_t iteration, size_t tensor, int64_t first,
            std::span<float> values) const override;

 private:
  struct Request;

  void fill_gaussian(const Request& request, float gain) const;
  void fill_noise(const Request& request, float gain) const;
  void spread_widely(const Request& request) const;
  void thin_out(const Request& request) const;
  void poison(const Request& request) const;
  float decay_at(int64_t iteration) const;
  bool bursts_at(int64_t iteration) const;
  template <class Change>
  void change_each(const Request& request, Change change) const;

  const Model& model_;
  GradientPattern pattern_;
  uint64_t seed_;
  int64_t iterations_;
  float deviation_;  // gives the whole gradient an expected norm of 0.5
};

}  // namespace optbench::workload
