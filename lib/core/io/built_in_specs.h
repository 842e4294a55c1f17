#pragma once

#include "lib/core/io/json.h"

namespace optbench {

// The spec files that this program and its Python package share, compiled in. The keys are
// "formats", "variants" and the name of each rule.
inline const Json& built_in_specs() {
  static const Json specs = Json::parse(
#include "generated/specs.h"
  );
  return specs;
}

}  // namespace optbench
