#include "kernels/cpu/window.h"

#include <bit>
#include <cstring>

#include "kernels/random.h"

namespace optbench::kernels::cpu {
namespace {

int64_t unit_length(const TensorWork& tensor, int64_t vector_length) {
  return tensor.formats.scaling == Scaling::block ? tensor.block : vector_length;
}

Window window_at(const UpdateRange& range, int64_t first, int64_t length) {
  const TensorWork& tensor = *range.tensor;
  const Formats& formats = tensor.formats;
  Window window{};
  window.first = first;
  window.logical = tensor.logical;
  window.logical.first += first;
  window.length = length;
  window.block_shift = std::countr_zero(static_cast<uint32_t>(tensor.block));
  window.param = static_cast<std::byte*>(tensor.param) + first * code_bytes(formats.param);
  window.grad = static_cast<const std::byte*>(range.grad) + first * code_bytes(formats.grad);
  window.formats = formats;
  window.coefficients = *range.coefficients;
  window.grad_scale = range.grad_scale * range.coefficients->sign;
  for (int state = 0; state < kStateCount; ++state) {
    const Codec codec = state_codec(formats, state);
    window.state[state].codes =
        static_cast<std::byte*>(tensor.state[state].codes) + first * code_bytes(codec);
    if (is_scaled(codec) && formats.scaling == Scaling::block) {
      window.state[state].scales = tensor.state[state].scales + (first >> window.block_shift);
    }
    if (formats.stochastic) {
      window.key[state] =
          rounding_key(range.coefficients->seed, state, tensor.id, range.coefficients->step);
    }
  }
  return window;
}

void copy_codes(Codec codec, const void* from, int64_t count, void* to) {
  if (codec != Codec::none) std::memcpy(to, from, static_cast<size_t>(count * code_bytes(codec)));
}

}  // namespace

Window whole_units(const UpdateRange& range, int64_t vector_length) {
  const int64_t unit = unit_length(*range.tensor, vector_length);
  Window window = window_at(range, range.begin, (range.end - range.begin) & ~(unit - 1));
  window.streams_param = may_stream(range);
  return window;
}

PaddedTail::PaddedTail(const UpdateRange& range, const Window& body, int64_t vector_length)
    : original_(window_at(range, body.first + body.length, range.end - body.first - body.length)),
      padded_(original_) {
  padded_.length = unit_length(*range.tensor, vector_length);
  const auto pad = [&](Codec codec, const void* from, Array& to) {
    std::memset(to, zero_code(codec), static_cast<size_t>(padded_.length * code_bytes(codec)));
    copy_codes(codec, from, original_.length, to);
    return to;
  };
  padded_.param = pad(original_.formats.param, original_.param, param_);
  padded_.grad = pad(original_.formats.grad, original_.grad, grad_);
  for (int state = 0; state < kStateCount; ++state) {
    padded_.state[state].codes =
        pad(state_codec(original_.formats, state), original_.state[state].codes, state_[state]);
  }
}

void PaddedTail::write_back() {
  copy_codes(original_.formats.param, param_, original_.length, original_.param);
  for (int state = 0; state < kStateCount; ++state) {
    copy_codes(state_codec(original_.formats, state), state_[state], original_.length,
               original_.state[state].codes);
  }
}

}  // namespace optbench::kernels::cpu
