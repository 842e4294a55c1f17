#include "lib/core/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lib/core/errors.h"

namespace optbench {

int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxDimensions)
    throw InputError(fmt::format("a shape has more than {} dimensions", kMaxDimensions));
  int64_t count = 1;
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) throw InputError(fmt::format("shape {} has a negative extent", to_text(shape)));
    if (extent > kMaxElements / count) {
      throw InputError(fmt::format("shape {} has more than 2^48 elements", to_text(shape)));
    }
    empty = empty || extent == 0;
    count *= extent == 0 ? 1 : extent;
  }
  return empty ? 0 : count;
}

std::string to_text(const Shape& shape) { return fmt::format("{}", fmt::join(shape, "x")); }

}  // namespace optbench
