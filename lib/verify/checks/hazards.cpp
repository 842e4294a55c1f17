// Warns of formats and settings that lose accuracy although every step is right. It stands in for
// `drift`, which a trace cannot give.
#include <fmt/format.h>

#include <set>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

class HazardWarnings final : public Check {
 public:
  explicit HazardWarnings(const RunLayout& layout) : layout_(layout) {}

  void begin_step(const StepHeader& header) override {
    for (const subject::TensorRecord& tensor : layout_.tensors) {
      if (tensor.frozen) continue;
      const Hyperparameters& values = header.groups[tensor.group];
      const RuleSpec& rule = tensor.storage.rule();
      if (const std::optional<Slot> second = tensor.storage.average(2))
        look_at_second_moment(tensor.storage.format(*second), values[rule.average(2)->beta]);
      for (const SlotSpec& moment : rule.slots) {
        const Slot slot = moment.slot;
        const Codebook* book =
            tensor.storage.has(slot) ? tensor.storage.format(slot).codebook.get() : nullptr;
        if (book != nullptr && book->resolution > 0 && moment.order == 1)
          warnings_.insert(
              fmt::format("{} may hold zero as {:.0e} of its block's largest value, so weights "
                          "with no gradient can drift",
                          name_of(slot), book->resolution));
      }
      const SlotFormat& weight = tensor.storage.format(tensor.storage.accumulator());
      if (weight.dtype == DType::kahan)
        warnings_.emplace(
            "the weights' Kahan compensation is bf16: an update under 2^-17 of its weight may be "
            "lost");
      if (tensor.storage.has_known_rule() && !weight.lossless() && !weight.scaled &&
          !weight.split && weight.rounding == Rounding::nearest)
        warnings_.insert(fmt::format(
            "the weights are {} with no wider master: an update under half their spacing is lost",
            traits(weight.dtype).name));
      if (rule.field("eps") != nullptr && tensor.arithmetic.math == DType::fp16 &&
          values.eps <= 0x1p-25)
        warnings_.insert(
            fmt::format("eps {:g} is zero in fp16, so a zero gradient gives 0/0", values.eps));
    }
  }

  void conclude(Findings& findings) const override {
    findings.warnings.insert(findings.warnings.end(), warnings_.begin(), warnings_.end());
  }

 private:
  // Half a spacing is between u / 2 and u of a value, and a step takes 1 - beta2 of it.
  void look_at_second_moment(const SlotFormat& format, double beta2) {
    const double u = unit_roundoff(format.dtype);
    if (format.dtype == DType::fp16 && !format.scaled)
      warnings_.emplace(
          "an unscaled fp16 second moment is zero below 3e-8, which leaves eps alone to divide by");
    if (format.rounding == Rounding::stochastic || format.codebook || 1 - beta2 >= u) return;
    warnings_.insert(fmt::format(
        "{} {} second moment cannot decay at beta2 {:g}{}: beta2 times a value rounds back to it",
        format.dtype == DType::bf16 ? "a" : "an", traits(format.dtype).name, beta2,
        format.scaled ? ", except with its scale" : (1 - beta2 < u / 2 ? "" : " for some values")));
  }

  const RunLayout& layout_;
  std::set<std::string> warnings_;
};

}  // namespace

void add_hazard_warnings(CheckSet& set) { set.add<HazardWarnings>(set.layout); }

}  // namespace optbench::verify
