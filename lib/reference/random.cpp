#include "lib/reference/random.h"

#include <algorithm>

#include "lib/core/host/vectorised.h"

namespace optbench::reference {
namespace {

// SplitMix64's step and output function.
uint64_t scramble_64(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x ^= x >> 30;
  x *= 0xBF58476D1CE4E5B9;
  x ^= x >> 27;
  x *= 0x94D049BB133111EB;
  x ^= x >> 31;
  return x;
}

uint32_t fold_halves(uint32_t x) { return x ^ (x >> 16); }

uint32_t mix_32(uint32_t x, uint32_t salt = 0) {
  x *= 0x7FEB352D;
  x ^= x >> 15;
  x ^= salt;
  return x * 0x846CA68B;
}

// The "lowbias32" integer hash, with `salt` mixed in before its second multiplication.
uint32_t scramble_32(uint32_t x, uint32_t salt = 0) {
  return fold_halves(mix_32(fold_halves(x), salt));
}

uint32_t low_half(uint64_t word) { return static_cast<uint32_t>(word); }
uint32_t high_half(uint64_t word) { return static_cast<uint32_t>(word >> 32); }

// scramble_32(scramble_32(low) ^ high) for consecutive `low`. A fold is linear and its own inverse,
// so the two in the middle cancel but for `high`. The chain is long, and is taken in two passes.
OPTBENCH_VECTORISED void fill_run(uint32_t low, uint32_t high, std::span<uint32_t> bits) {
  for (uint32_t& word : bits) word = mix_32(fold_halves(low++));
  for (uint32_t& word : bits) word = fold_halves(mix_32(word ^ fold_halves(high)));
}

// The elements 2k and 2k + 1 of a logical tensor share one hash. The first takes its low 16 bits,
// and the second its high 16.
OPTBENCH_VECTORISED void fill_run_of_draws(uint64_t key, uint64_t index,
                                           std::span<uint16_t> draws) {
  for (uint16_t& draw : draws) {
    const uint64_t pair = index / 2;
    const uint32_t word =
        scramble_32(low_half(key) + low_half(pair), high_half(key) + high_half(pair));
    draw = static_cast<uint16_t>(word >> (low_half(index++) % 2 * 16));
  }
}

}  // namespace

RandomStream::RandomStream(uint64_t seed, Purpose purpose, uint64_t tensor, uint64_t step,
                           uint64_t microbatch) {
  for (const uint64_t word : {seed, static_cast<uint64_t>(purpose), tensor, step, microbatch}) {
    key_ = scramble_64(key_ ^ word);
  }
}

RandomStream RandomStream::through(const ElementMap& elements) const {
  RandomStream stream = *this;
  stream.elements_ = elements;
  return stream;
}

uint32_t RandomStream::at(int64_t index) const {
  const auto counter = static_cast<uint64_t>(elements_.logical(index));
  return scramble_32(scramble_32(low_half(key_) + low_half(counter)) ^
                     (high_half(key_) + high_half(counter)));
}

void RandomStream::fill(int64_t first, std::span<uint32_t> bits) const {
  elements_.from(first).for_each_run(bits, [&](int64_t index, std::span<uint32_t> run) {
    // The counter's high half must stay the same within one fill_run.
    for (auto counter = static_cast<uint64_t>(index); !run.empty();) {
      const size_t count = std::min<uint64_t>(run.size(), (uint64_t{1} << 32) - low_half(counter));
      fill_run(low_half(key_) + low_half(counter), high_half(key_) + high_half(counter),
               run.first(count));
      run = run.subspan(count);
      counter += count;
    }
  });
}

void RandomStream::fill_draws(int64_t first, std::span<uint16_t> draws) const {
  elements_.from(first).for_each_run(draws, [&](int64_t index, std::span<uint16_t> run) {
    fill_run_of_draws(key_, static_cast<uint64_t>(index), run);
  });
}

}  // namespace optbench::reference
