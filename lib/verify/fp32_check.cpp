#include "lib/verify/fp32_check.h"

#include "lib/reference/rounding.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

class Fp32Check final : public Check {
 public:
  Fp32Check(const RunLayout& layout, const Fp32Run& run) : run_(run), params_(layout.threads) {}

  void observe(const StepHeader& header, const StepSlice& slice) override {
    const Storage& storage = slice.tensor->storage;
    for (const Slot slot : {Slot::exp_avg, Slot::exp_avg_sq, storage.weight()}) {
      mismatches_.compare(header, slice, slot, run_.state(slice, slot), slice.after[slot]);
    }
    if (!storage.has(Slot::master)) return;
    std::vector<float>& param = params_[slice.thread];
    param.resize(slice.range.length);
    reference::cast_to_param(storage, run_.state(slice, Slot::master), param);
    mismatches_.compare(header, slice, Slot::param, param, slice.after[Slot::param]);
  }

  void conclude(Findings& findings) const override {
    findings.checks.push_back(mismatches_.bitwise_result("fp32"));
  }

 private:
  const Fp32Run& run_;
  std::vector<std::vector<float>> params_;  // one per thread
  Mismatches mismatches_;
};

}  // namespace

bool should_equal_fp32(const Storage& storage) {
  return storage.grad == DType::fp32 && storage.lossless_state();
}

std::unique_ptr<Check> make_fp32_check(const RunLayout& layout, const Fp32Run& run) {
  return std::make_unique<Fp32Check>(layout, run);
}

}  // namespace optbench::verify
