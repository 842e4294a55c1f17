// Synthetic gradients. gradients.cpp defines each pattern.
#pragma once

#include <cstdint>
#include <span>

#include "lib/reference/random.h"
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
  recorded,  // replayed from a trace; Gradients does not make it
};

// Each value is a function of the seed and its position alone, so any run of elements can be made
// again, on any thread.
class Gradients final : public GradientSource {
 public:
  Gradients(const Model& model, GradientPattern pattern, uint64_t seed, int64_t iterations,
            const Batching& batching = {});

  // The number of parts does not depend on the layout. Each element of a microbatch falls to one
  // part, at random.
  int parts(size_t tensor) const override { return parts_[tensor]; }
  int64_t tokens(int64_t iteration, int microbatch) const override;
  void fill_leaf(int64_t iteration, size_t tensor, const Leaf& leaf, const ElementMap& elements,
                 std::span<float> values) const override;

 private:
  struct Request;

  reference::RandomStream stream(reference::Purpose purpose, const Request& request) const;
  reference::RandomStream lasting_stream(reference::Purpose purpose, const Request& request) const;
  void fill_microbatch(const Request& request) const;
  void fill_gaussian(const Request& request, float gain) const;
  void fill_noise(const Request& request, float gain) const;
  void spread_widely(const Request& request) const;
  void thin_out(const Request& request) const;
  void poison(const Request& request) const;
  float decay_at(int64_t iteration) const;
  bool bursts_at(int64_t iteration) const;
  template <class Change>
  void change_each(const Request& request, Change change,
                   reference::Purpose purpose = reference::Purpose::gradient_kind) const;

  const Model& model_;
  GradientPattern pattern_;
  uint64_t seed_;
  int64_t iterations_;
  std::vector<int> parts_;
  float deviation_;  // gives the whole gradient an expected norm of 0.5
};

}  // namespace optbench::workload
