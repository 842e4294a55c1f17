// Tries the known explanations of a failed step check, from the plainest to the most general.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "lib/core/text.h"
#include "lib/reference/rounding.h"
#include "lib/verify/diagnosis/fitting.h"
#include "lib/verify/diagnosis/implementations.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

std::string unasked_change(const Specimen& specimen) {
  std::vector<std::string_view> names;
  bool is_finite = true;
  for (const Slot slot : kSlots) {
    if (same_values(specimen.before[slot], specimen.after[slot])) continue;
    names.push_back(name_of(slot));
    for (const float value : specimen.after[slot]) is_finite = is_finite && std::isfinite(value);
  }
  const std::string what = fmt::format("{} of {}", fmt::join(names, ", "), specimen.tensor.name);
  if (!specimen.skipped) return what + " changed, although it has no gradient";
  const Slot weight = specimen.tensor.storage.weight();
  if (!same_values(specimen.before[weight], specimen.after[weight]))
    return fmt::format("the step is applied although it should be skipped: {} changed", what);
  const auto is_zero = [](float value) { return value == 0; };
  const Storage& storage = specimen.tensor.storage;
  const std::vector<float>& buffer = specimen.before[storage.first_moment()];
  // With no count, an optimizer tells its first step by whether the buffer exists.
  const bool was_fresh =
      !storage.rule().uses_count && !buffer.empty() && std::ranges::all_of(buffer, is_zero);
  return fmt::format("the skipped step leaves the weights, but changes {}{}", what,
                     was_fresh ? ", which looks like a buffer that was made and never initialised"
                               : (is_finite ? "" : ", to values that are not finite"));
}

std::string wrong_cast(const Specimen& specimen) {
  const Storage& storage = specimen.tensor.storage;
  if (!storage.has(Slot::master) || storage.has_fp8_param()) return "";
  const DType dtype = storage.format(Slot::param).dtype;
  const std::vector<float>& param = specimen.after[Slot::param];
  const std::vector<float>& master = specimen.after[Slot::master];
  std::vector<float> ties_away = master;
  reference::round_ties_away(dtype, ties_away);
  if (same_values(ties_away, param))
    return "the parameter rounds ties away from zero, as with a remainder master; if that is "
           "meant, declare --variant ties-away";
  if (is_rounding_of(dtype, master, param))
    return "the parameter rounds ties to even, not away from zero as declared";
  if (same_values(specimen.before[Slot::param], param))
    return "the master is updated, but never copied to the parameter";
  if (is_rounding_of(dtype, specimen.before[Slot::master], param))
    return "the parameter is the cast of the master of the step before";
  const auto is_truncated = [&](float exact, float cast) {
    return std::fabs(cast) <= std::fabs(exact) &&
           std::fabs(exact - cast) <
               std::ldexp(std::fabs(exact), -traits(dtype).mantissa_bits) + 0x1p-24F;
  };
  if (same_values(std::vector<float>(param.size()), param))
    return "the parameter is overwritten with zeros";
  if (std::equal(master.begin(), master.end(), param.begin(), is_truncated))
    return "the parameter is its master truncated, not rounded to nearest";
  return "";
}

std::string untouched_elements(const std::map<size_t, WrongElements>& tensors) {
  const auto all = [&](int64_t WrongElements::*which) {
    return std::ranges::all_of(
        tensors, [&](const auto& entry) { return entry.second.*which == entry.second.count; });
  };
  if (tensors.empty() || !all(&WrongElements::still_weights)) return "";
  const WrongElements& first = tensors.begin()->second;
  const int64_t span = first.last - first.first + 1;
  std::string words =
      fmt::format("{} of {}, from index {} to {}, never change", counted(first.count, "element"),
                  first.tensor, first.first, first.last);
  if (span == first.length && 2 * first.count > span) {
    words = first.tensor + " never changes";
  } else if (span == 1 && first.last == first.length - 1) {
    words = fmt::format("the last element of {} never changes", first.tensor);
  } else if (span < first.length && (first.first == 0 || first.last == first.length - 1)) {
    words = fmt::format("the {} {} of {} never change", first.first == 0 ? "first" : "last",
                        counted(span, "element"), first.tensor);
  }
  if (!all(&WrongElements::untouched)) words += ", although the moments do";
  if (tensors.size() == 1) return words;
  return fmt::format("{}; likewise in {}", words, counted(std::ssize(tensors) - 1, "other tensor"));
}

std::string spoilt_values(const Specimen& specimen) {
  const size_t i = specimen.first_wrong;
  const Storage& storage = specimen.tensor.storage;
  const Slot first = storage.first_moment();
  if (storage.has(first) && storage.format(first).scaled && specimen.grad[i] == 0 &&
      specimen.before[first][i] == 0 && std::isnormal(specimen.after[first][i]))
    return fmt::format("the format of {} cannot hold zero, so weights with no gradient drift",
                       name_of(first));
  for (const Slot slot : kCausalOrder) {
    if (!storage.has(slot) || std::isfinite(specimen.after[slot][i])) continue;
    const SlotFormat& format = storage.format(slot);
    const size_t block =
        format.block > 0 ? static_cast<size_t>(format.block) : specimen.grad.size();
    const auto grads =
        std::span(specimen.grad)
            .subspan(i / block * block, std::min(block, specimen.grad.size() - i / block * block));
    const float largest = reference::largest_finite_magnitude(grads);
    if (format.scaled && (largest == 0 || largest > 0x1p63F))
      return fmt::format("{} makes the scale of {} infinite, and its whole block NaN",
                         largest == 0 ? "an all-zero block" : "one value that overflows",
                         name_of(slot));
    const std::optional<Slot> second = storage.average(2);
    if (slot == storage.weight() && second && specimen.after[*second][i] == 0)
      return fmt::format(
          "the update divides by zero: the second moment is 0, and eps ({:g}) is lost, as in fp16",
          specimen.update.values.eps);
  }
  return "";
}

std::string first_that_fits(const std::vector<KnownCause>& causes, const Specimens& specimens,
                            double limit) {
  for (const KnownCause& cause : causes) {
    if (worst_ratio(specimens, cause.change, limit) <= limit) return cause.words;
  }
  return "";
}

// All of them; then those of the first step; then its first tensor's.
std::vector<Specimens> narrowing_scopes(const Specimens& all) {
  std::vector<Specimens> scopes{all};
  for (const bool one_tensor : {false, true}) {
    Specimens kept = all;
    std::erase_if(kept, [&](const Specimen* specimen) {
      return specimen->iteration != all.front()->iteration ||
             (one_tensor && specimen->tensor.name != all.front()->tensor.name);
    });
    if (kept.size() < scopes.back().size()) scopes.push_back(kept);
  }
  return scopes;
}

std::string wrong_formula(const Specimens& all, double limit) {
  const Specimen& first = *all.front();
  const std::array<std::function<std::string(const Specimens&, double)>, 5> attempts{
      std::bind_front(&first_that_fits, formula_causes(first)), &fit_step_count, &fit_one_setting,
      std::bind_front(&first_that_fits, precision_causes(first)), &fit_several_settings};
  const std::vector<Specimens> scopes = narrowing_scopes(all);
  for (const Specimens& scope : scopes) {
    for (const auto& attempt : attempts) {
      std::string words = attempt(scope, limit);
      if (words.empty()) continue;
      if (scope.size() == all.size()) return words;
      const bool one_tensor = scope.back()->tensor.name == first.tensor.name;
      return fmt::format("at step {}{}, {}", first.iteration,
                         one_tensor ? " in " + first.tensor.name : "", words);
    }
  }
  for (const Specimen* specimen : scopes.front()) {
    if (std::string words = mixed_layouts(*specimen, limit); !words.empty()) return words;
  }
  return "";
}

}  // namespace

std::string diagnose(const Evidence& evidence) {
  Specimens specimens = evidence.specimens();
  if (specimens.empty()) return std::string(kNoKnownCause);
  const Specimen& first = *specimens.front();
  if (!first.is_updated) return unasked_change(first);
  std::erase_if(specimens, [](const Specimen* specimen) { return !specimen->is_updated; });
  const auto as_declared = [](Guess&) {};
  std::string words = untouched_elements(evidence.wrong_elements());
  if (worst_ratio({&first}, as_declared, 1) <= 1) {
    words = wrong_cast(first);
  } else if (words.empty()) {
    words = spoilt_values(first);
    // Another formula has roundings of its own, but a guess must be far better than the declared.
    const double limit = std::clamp(worst_ratio({&first}, as_declared, 8) / 4, 1.0, 2.0);
    const auto explain = implementations_of(first.tensor.storage.algorithm).explain;
    if (words.empty() && explain != nullptr) words = explain(first);
    if (words.empty()) words = wrong_formula(specimens, limit);
  }
  return words.empty() ? std::string(kNoKnownCause) + layout_hint(first.tensor) : words;
}

}  // namespace optbench::verify
