// The kernels that each back end compiles. A back end has one kernel body, which switches on a
// Formats. It is compiled once for each rule and number of moments, and once more, with the
// switches folded away, for each of a rule's hot formats. Each of those costs build time on every
// target.
#pragma once

#include "kernels/update_rule.h"

namespace optbench::kernels {

struct Variant {
  Formats formats;  // of a general variant, only the rule counts
  int moments = 0;
  bool is_hot = false;
};

struct VariantTable {
  Variant of[128];
  int count = 0;

  // A rule's hot variants precede its general ones.
  template <Rule kRule>
  constexpr void add() {
    for (Formats formats : Kernel<kRule>::kHot) {
      formats.rule = kRule;
      of[count++] = {formats, moment_count(formats), true};
    }
    for (int kept = Kernel<kRule>::kFewestMoments; kept <= Kernel<kRule>::kMostMoments; ++kept)
      of[count++] = {{.rule = kRule}, kept};
  }
};

inline constexpr VariantTable kVariantTable = [] {
  VariantTable table;
#define OPTBENCH_ADD(name) table.add<Rule::name>();
  OPTBENCH_RULES_WITH_KERNELS(OPTBENCH_ADD)
#undef OPTBENCH_ADD
  return table;
}();

inline constexpr int kVariantCount = kVariantTable.count;

// Device code may call this only in a constant expression, since the table is on the host.
OPTBENCH_INLINE constexpr Variant variant_at(int variant) { return kVariantTable.of[variant]; }

// The first variant that can run `formats`, whose rule must have a kernel.
constexpr int variant_of(const Formats& formats, bool may_be_hot = true) {
  for (int index = 0;; ++index) {
    const Variant& variant = kVariantTable.of[index];
    if (variant.is_hot
            ? may_be_hot && variant.formats == formats
            : variant.formats.rule == formats.rule && variant.moments == moment_count(formats))
      return index;
  }
}

// The general variant with the same rule and number of moments.
constexpr int general_variant(int variant) {
  return variant_at(variant).is_hot ? variant_of(variant_at(variant).formats, false) : variant;
}

}  // namespace optbench::kernels
