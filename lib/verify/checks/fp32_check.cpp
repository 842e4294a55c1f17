// `fp32`: the weight and moments equal the FP32 run's, and the parameter is their cast.
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

class Fp32Check final : public Check {
 public:
  Fp32Check(const RunLayout& layout, const Fp32Run& run, ParamCast& cast)
      : layout_(layout), run_(run), cast_(cast) {}

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Storage& storage = slice.tensor->storage;
    for (const Slot slot : kMoments) {
      if (storage.has(slot))
        mismatches_.compare(header, slice, slot, run_.state(slice, slot), slice.after[slot]);
    }
    const std::span<const float> weights = run_.state(slice, Slot::master);
    mismatches_.compare(header, slice, storage.weight(), weights, slice.after[storage.weight()]);
    if (!storage.has(Slot::master)) return;
    mismatches_.compare(
        header, slice, Slot::param,
        is_updated(header, slice) ? cast_.of(slice, weights) : slice.before[Slot::param],
        slice.after[Slot::param]);
  }

  void conclude(Findings& findings) const override {
    findings.checks.push_back(mismatches_.bitwise_result("fp32", layout_));
  }

 private:
  const RunLayout& layout_;
  const Fp32Run& run_;
  ParamCast& cast_;
  Mismatches mismatches_;
};

}  // namespace

void add_fp32_check(CheckSet& set) { set.add<Fp32Check>(set.layout, set.fp32_run(), set.cast); }

}  // namespace optbench::verify
