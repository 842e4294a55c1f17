#include "lib/workload/weights.h"

#include <algorithm>
#include <array>
#include <limits>

#include "lib/workload/distributions.h"

namespace optbench::workload {
namespace {

using reference::Purpose;
using reference::RandomStream;
using Limits = std::numeric_limits<float>;

// The ends of the ranges of fp32, bf16 and fp16.
constexpr std::array kEdgeWeights{0.0F,
                                  Limits::denorm_min(),
                                  0x1p-133F,
                                  0x1p-126F,
                                  0x1p-24F,
                                  0x1p-14F,
                                  65504.0F,
                                  0x1.fep127F,
                                  1.0F,
                                  Limits::max(),
                                  Limits::infinity(),
                                  Limits::quiet_NaN()};

}  // namespace

void Weights::fill(size_t tensor, int64_t first, std::span<float> values) const {
  const TensorSpec& spec = model_.tensors[tensor];
  if (spec.read) {
    spec.read(first, values);
  } else if (spec.file) {
    spec.file->read_floats(spec.file->tensors().at(spec.name), first, values);
  } else if (spec.constant) {
    std::fill(values.begin(), values.end(), *spec.constant);
  } else {
    fill_normal(RandomStream(seed_, Purpose::weight_radius, tensor, 0),
                RandomStream(seed_, Purpose::weight_angle, tensor, 0), first, 0.02F, values);
  }
  if (pattern_ != WeightPattern::edge) return;
  const RandomStream kinds(seed_, Purpose::weight_kind, tensor, 0);
  for (float& value : values) {
    const uint32_t bits = kinds.at(first++);
    if (bits % 4 != 0) continue;
    const float edge = kEdgeWeights.at((bits >> 8) % kEdgeWeights.size());
    value = (bits & 4) == 0 ? edge : -edge;
  }
}

}  // namespace optbench::workload
