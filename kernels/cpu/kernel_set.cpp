#include "kernels/cpu/kernel_set.h"

#include <cctype>

// foreach_target.h must precede the per-target headers.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernel_set.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "kernels/cpu/accumulation-inl.h"
#include "kernels/cpu/arrays-inl.h"
#include "kernels/cpu/cast-inl.h"
#include "kernels/cpu/squares-inl.h"
#include "kernels/cpu/update-inl.h"
// clang-format on

#if HWY_ONCE
namespace optbench::kernels::cpu {
namespace {

HWY_EXPORT(measure);
HWY_EXPORT(update);
HWY_EXPORT(sum_squares);
HWY_EXPORT(widen);
HWY_EXPORT(narrow);
HWY_EXPORT(accumulate);
HWY_EXPORT(measure_patch);
HWY_EXPORT(cast_patch);
HWY_EXPORT(measure_run);
HWY_EXPORT(cast_run);

std::string isa_name(int64_t target) {
  if (target == HWY_AVX3) return "avx512";
  if (target == HWY_SCALAR || target == HWY_EMU128) return "scalar";
  std::string name = hwy::TargetName(target);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

// Highway's own dispatch is process-wide; indexing its tables lets each back end pick for itself.
KernelSet kernels_for(int64_t target) {
  hwy::ChosenTarget chosen;
  chosen.Update(target);
  const size_t index = chosen.GetIndex();
  return {isa_name(target),
          HWY_DISPATCH_TABLE(measure)[index],
          HWY_DISPATCH_TABLE(update)[index],
          HWY_DISPATCH_TABLE(sum_squares)[index],
          HWY_DISPATCH_TABLE(widen)[index],
          HWY_DISPATCH_TABLE(narrow)[index],
          HWY_DISPATCH_TABLE(accumulate)[index],
          HWY_DISPATCH_TABLE(measure_patch)[index],
          HWY_DISPATCH_TABLE(cast_patch)[index],
          HWY_DISPATCH_TABLE(measure_run)[index],
          HWY_DISPATCH_TABLE(cast_run)[index],
          multiply_tile_at(index),
          line_kernels_at(index)};
}

}  // namespace

const std::vector<KernelSet>& kernel_sets() {
  static const std::vector<KernelSet> sets = [] {
    std::vector<KernelSet> found;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      found.push_back(kernels_for(target));
    }
    return found;
  }();
  return sets;
}

}  // namespace optbench::kernels::cpu
#endif
