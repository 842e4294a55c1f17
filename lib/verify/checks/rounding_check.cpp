// The step bound allows a stochastically rounded value a whole spacing, which could hide a lost
// decay. So this check sums the errors against FP64, in spacings, with weights that are known
// before each draw: the value's sign, the side that its old value lies on, and the errors of its
// neighbour, of the tensor before and of the step before. What the step's own arithmetic could add
// to a sum is taken off first.
#include "lib/verify/checks/rounding_check.h"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

// By Hoeffding's inequality, an honest sum passes this with a chance under 2 exp(-8^2 / 2) = 3e-14.
constexpr double kMostDeviations = 8;
// What a draw of only 16 bits may bias a rounding by, in spacings.
constexpr double kCoarseDraw = 0x1p-16;
constexpr size_t kHeadLength = 2048;

// In spacings. Both are 0 where the FP64 value is not known well enough.
struct RoundingError {
  float error = 0;
  float doubt = 0;  // how far from 0 an honest error's mean may be
  float sign = 1;   // of the value
};

// Of errors times weights that were known before each draw. The sums are integers, so that they do
// not depend on the threads.
struct WeightedErrors {
  static constexpr double kUnit = 0x1p20;

  int64_t count = 0;
  int64_t sum = 0;
  int64_t squared_weights = 0;
  int64_t doubt = 0;

  void add(RoundingError draw, double weight) {
    if (draw.doubt == 0 || weight == 0) return;
    ++count;
    sum += static_cast<int64_t>(draw.error * weight * kUnit);
    squared_weights += static_cast<int64_t>(weight * weight * kUnit) + 1;
    doubt += static_cast<int64_t>(draw.doubt * std::fabs(weight) * kUnit) + 2;
  }

  void add(const WeightedErrors& other) {
    count += other.count;
    sum += other.sum;
    squared_weights += other.squared_weights;
    doubt += other.doubt;
  }

  // An error lies in an interval of one spacing, so its deviation is at most a half.
  double deviations() const {
    const auto excess = static_cast<double>(std::max<int64_t>(std::abs(sum) - doubt, 0));
    return count == 0 ? 0 : 2 * excess / std::sqrt(static_cast<double>(squared_weights) * kUnit);
  }
};

// Each kind of pair has two: noise may be added to a value, or to its magnitude.
enum Statistic : uint8_t {
  outward,
  backward,
  neighbours,
  tensors = 4,
  steps = 6,
  statistic_count = 8
};
using NoiseSums = PerSlot<std::array<WeightedErrors, statistic_count>>;
using Head = PerSlot<std::vector<RoundingError>>;

std::string cause_of(Slot slot, size_t statistic, const WeightedErrors& sums) {
  const double mean =
      static_cast<double>(sums.sum) / WeightedErrors::kUnit / static_cast<double>(sums.count);
  if (statistic == outward)
    return fmt::format(
        "{} is biased {} zero by {:.2g} of a spacing{}", name_of(slot),
        mean > 0 ? "away from" : "toward", std::fabs(mean),
        mean > 0 ? ", as when a decay is rounded away before the stochastic rounding" : "");
  if (statistic == backward)
    return fmt::format("{} is biased {} its old value by {:.2g} of a spacing", name_of(slot),
                       mean > 0 ? "toward" : "away from", std::fabs(mean));
  constexpr std::array kSharers{"neighbouring elements", "different tensors", "successive steps"};
  return fmt::format("{} share the rounding noise of {}", kSharers.at((statistic - neighbours) / 2),
                     name_of(slot));
}

class RoundingCheck final : public Check {
 public:
  explicit RoundingCheck(const RunLayout& layout) : layout_(layout), sums_(layout.threads) {}

  void begin_step(const StepHeader& header) override {
    // Replicas rightly share their noise, so one rank of a trace must speak for all.
    looks_ = (!layout_.is_recorded || header.rank == 0) && layout_.any_storage(&has_judged_noise);
    applies_ = applies_ || looks_;
    heads_.assign(looks_ ? layout_.tensors.size() : 0, {});
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (!looks_ || !is_updated(header, slice)) return;
    const subject::TensorRecord& tensor = *slice.tensor;
    const auto bound = make_step_bound(measured_update_of(header, slice), tensor.arithmetic.math,
                                       tensor.arithmetic.scaling);
    TileEstimates tile{};
    for (size_t begin = 0; begin < slice.range.length; begin += kTileLength) {
      bound->estimate(tile_inputs(tensor.storage, slice.grad, slice.before, begin), tile);
      for (const Slot slot : kSlots) {
        if (is_noise_judged(tensor.storage, slot))
          add_tile(slice, slot, begin, tile.of(tensor.storage, slot));
      }
    }
  }

  void end_step(const StepHeader& /*header*/) override {
    const Head* last = nullptr;
    for (size_t index = 0; index < heads_.size(); ++index) {
      if (last != nullptr) pair_up(heads_[index], *last, tensors);
      Head& earlier = earlier_[layout_.tensors[index].name];
      pair_up(heads_[index], earlier, steps);
      earlier = heads_[index];
      last = &heads_[index];
    }
  }

  void conclude(Findings& findings) const override {
    if (!applies_) return;
    const NoiseSums all = total(layout_.from_each_rank("the rounding check", total(sums_)));
    CheckResult result = judge("rounding", 0, kMostDeviations, 0);
    int64_t compared = 0;
    for (const Slot slot : kSlots) compared += all[slot][outward].count;
    for (const Slot slot : kSlots) {
      for (size_t statistic = 0; statistic < statistic_count; ++statistic) {
        const WeightedErrors& sums = all[slot].at(statistic);
        if (sums.deviations() < result.value) continue;
        result = judge("rounding", sums.deviations(), kMostDeviations, compared);
        if (result.status != Status::fail) continue;
        result.reason = fmt::format(
            "the stochastic rounding's errors are {:.0f} deviations from chance", result.value);
        result.cause = cause_of(slot, statistic, sums);
      }
    }
    findings.checks.push_back(result);
  }

 private:
  static NoiseSums total(const std::vector<NoiseSums>& parts) {
    NoiseSums all;
    for (const NoiseSums& part : parts) {
      for (const Slot slot : kSlots) {
        for (size_t i = 0; i < statistic_count; ++i) all[slot].at(i).add(part[slot].at(i));
      }
    }
    return all;
  }

  void add_tile(const StepSlice& slice, Slot slot, size_t begin, const Estimates& exact) {
    const FormatSpec& format = traits(slice.tensor->storage.format(slot).dtype);
    const double least = std::ldexp(1.0, format.min_exponent);
    const double per_binade = std::ldexp(1.0, format.mantissa_bits);
    auto& sums = sums_[slice.thread][slot];
    RoundingError last;
    for (size_t i = 0; i < std::min(kTileLength, slice.range.length - begin); ++i) {
      const double value = exact.value[i];
      const double per_spacing = per_binade / std::max(reference::binade(std::fabs(value)), least);
      const double error = (slice.after[slot][begin + i] - value) * per_spacing;
      const double doubt = exact.bound[i] * per_spacing;
      RoundingError draw;
      // Beyond two spacings, `step` fails.
      if (doubt < 1.0 / 16 && std::fabs(error) < 2 && std::fabs(value) < format.max)
        draw = {static_cast<float>(error), static_cast<float>(doubt + kCoarseDraw),
                value < 0 ? -1.0F : 1.0F};
      sums[outward].add(draw, draw.sign);
      sums[backward].add(draw, slice.before[slot][begin + i] < value ? -1 : 1);
      add_pair(draw, std::exchange(last, draw), &sums[neighbours]);
      if (slice.range.begin == 0 && begin < kHeadLength)
        heads_[slice.range.tensor][slot].push_back(draw);
    }
  }

  static void add_pair(RoundingError draw, RoundingError known, WeightedErrors* sums) {
    sums[0].add(draw, known.error);
    sums[1].add(draw, known.error * known.sign * draw.sign);
  }

  void pair_up(const Head& head, const Head& known, Statistic statistic) {
    for (const Slot slot : kSlots) {
      for (size_t i = 0; i < std::min(head[slot].size(), known[slot].size()); ++i)
        add_pair(head[slot][i], known[slot][i], &sums_.front()[slot].at(statistic));
    }
  }

  const RunLayout& layout_;
  std::vector<NoiseSums> sums_;  // one per thread
  std::vector<Head> heads_;      // the first errors of each tensor, in this step
  std::map<std::string, Head> earlier_;
  bool looks_ = false;
  bool applies_ = false;
};

}  // namespace

void add_rounding_check(CheckSet& set) { set.add<RoundingCheck>(set.layout); }

}  // namespace optbench::verify
