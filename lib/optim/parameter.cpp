#include "lib/optim/parameter.h"

#include <fmt/format.h>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::optim {

void require_aligned(const Parameter& parameter, std::string_view what, const void* data,
                     DType dtype) {
  if (reinterpret_cast<uintptr_t>(data) % byte_size(dtype, 1) == 0) return;
  throw InputError(fmt::format("the {} of parameter {} is not aligned for {}", what,
                               quote(parameter.name), traits(dtype).name));
}

void validate(const Parameter& parameter) {
  if (element_count(parameter.shape) > 0) {
    if (parameter.data == nullptr)
      throw InputError(fmt::format("parameter {} has no data", quote(parameter.name)));
    if (parameter.dtype == DType::fp8 && parameter.fp8_scales == nullptr) {
      throw InputError(fmt::format("FP8 parameter {} has no scales", quote(parameter.name)));
    }
  }
  require_aligned(parameter, "data", parameter.data, parameter.dtype);
  require_aligned(parameter, "gradient", parameter.grad, parameter.grad_dtype);
  require_aligned(parameter, "scale array", parameter.fp8_scales, DType::fp32);
}

}  // namespace optbench::optim
