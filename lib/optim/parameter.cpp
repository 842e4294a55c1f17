#include "lib/optim/parameter.h"

#include <fmt/format.h>

#include <cstdint>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::optim {
namespace {

void require_view(const Parameter& parameter, std::string_view what, const void* data,
                  DType dtype) {
  if (data == nullptr && element_count(parameter.shape) > 0) {
    throw InputError(fmt::format("parameter {} has no {}", quote(parameter.name), what));
  }
  if (reinterpret_cast<uintptr_t>(data) % byte_size(dtype, 1) != 0) {
    throw InputError(fmt::format("the {} of parameter {} is not aligned for {}", what,
                                 quote(parameter.name), traits(dtype).name));
  }
}

}  // namespace

void validate(const Parameter& parameter) {
  require_view(parameter, "data", parameter.data, parameter.dtype);
  require_view(parameter, "gradient", parameter.grad, parameter.grad_dtype);
}

}  // namespace optbench::optim
