// `reference`: the first state is the reference's, and so is each step from the state before it. By
// induction, the subject equals the reference at every step. `topology` reads what differs, so the
// comparison may run without giving a result of its own.
#include "lib/step/tensor_maxima.h"
#include "lib/verify/mismatches.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

class ReferenceCheck final : public Check {
 public:
  ReferenceCheck(const RunLayout& layout, ParamCast& cast, UnroundedStep& unrounded,
                 Mismatches& mismatches, bool reports)
      : layout_(layout),
        cast_(cast),
        unrounded_(unrounded),
        mismatches_(mismatches),
        reports_(reports),
        states_(layout.threads),
        initial_maxima_(layout),
        maxima_(layout) {}

  bool wants_survey() const override { return maxima_.needed(); }

  void begin_step(const StepHeader& header) override {
    maxima_.reset();
    if (layout_.is_recorded) initial_maxima_.reset();
    if (!header.norms) return;
    mismatches_.compare(header, "skipped", header.skipped ? 1 : 0, header.report.skipped ? 1 : 0);
    if (header.report.grad_norm) {
      mismatches_.compare(header, "grad_norm", header.norms->stored, *header.report.grad_norm);
    }
    if (header.report.num_zeros)
      mismatches_.compare(header, "num_zeros", static_cast<double>(header.norms->zeros),
                          static_cast<double>(*header.report.num_zeros));
    if (header.report.loss_scale)
      mismatches_.compare(header, "loss_scale", header.loss_scale, *header.report.loss_scale);
  }

  void survey(const StepHeader& header, const StepSlice& slice) override {
    subject::StateView initial;
    initial[Slot::master] = slice.initial_weights;
    if (!slice.initial_weights.empty()) initial_maxima_.raise(slice, initial);
    if (is_updated(header, slice)) maxima_.raise(slice, unrounded_.of(header, slice));
  }

  void observe(const StepHeader& header, const StepSlice& slice) override {
    if (!slice.initial_weights.empty()) {
      reference::StoredState& initial = states_[slice.thread];
      initial.start(slice.tensor->storage, slice.initial_weights,
                    initial_maxima_.of(slice)[Slot::master]);
      subject::StateView expected = initial.view();
      if (slice.tensor->storage.has_fp8_param()) expected[Slot::param] = cast_.initial(slice);
      if (!slice.initial_model.empty()) expected[Slot::param] = slice.initial_model;
      compare(header, slice, expected, slice.before, "initial ");
    }
    if (!is_updated(header, slice)) {
      compare(header, slice, slice.before, slice.after, "");
      return;
    }
    compare(header, slice, stored_step(header, slice), slice.after, "");
  }

  void conclude(Findings& findings) const override {
    if (reports_) findings.checks.push_back(mismatches_.bitwise_result("reference", layout_));
  }

 private:
  // Storing changes nothing in a lossless slot, so only the others are copied to be rounded.
  subject::StateView stored_step(const StepHeader& header, const StepSlice& slice) {
    const Storage& storage = slice.tensor->storage;
    const bool has_master = storage.has(Slot::master);
    const bool has_exact_master = has_master && storage.format(Slot::master).lossless();
    subject::StateView expected = unrounded_.of(header, slice);
    subject::StateView lossy = expected;
    for (const Slot slot : kSlots) {
      if (storage.has(slot) &&
          (slot == Slot::param && has_master ? has_exact_master : storage.format(slot).lossless()))
        lossy[slot] = {};
    }
    reference::StoredState& state = states_[slice.thread];
    state.assign(storage, lossy);
    state.store(
        {layout_.seed, slice.range.tensor, header.steps[slice.range.tensor], slice.elements()},
        maxima_.of(slice));
    for (const Slot slot : kSlots) {
      if (!lossy[slot].empty()) expected[slot] = state[slot];
    }
    if (has_exact_master || storage.has_fp8_param())
      expected[Slot::param] = cast_.of(slice, expected[Slot::master]);
    return expected;
  }

  void compare(const StepHeader& header, const StepSlice& slice, const subject::StateView& expected,
               const subject::StateView& actual, std::string_view when) {
    for (const Slot slot : kCausalOrder) {
      mismatches_.compare(header, slice, slot, expected[slot], actual[slot], when);
    }
  }

  const RunLayout& layout_;
  ParamCast& cast_;
  UnroundedStep& unrounded_;
  Mismatches& mismatches_;
  bool reports_;
  std::vector<reference::StoredState> states_;  // one per thread
  subject::TensorMaxima initial_maxima_;
  subject::TensorMaxima maxima_;
};

}  // namespace

void add_reference_check(CheckSet& set) {
  set.add<ReferenceCheck>(set.layout, set.cast, set.unrounded, set.from_reference,
                          set.runs("reference"));
}

}  // namespace optbench::verify
