#include "lib/backend/cpu_shards.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "lib/core/shape.h"

namespace optbench::backend {

void accumulate_on_cpu(const kernels::cpu::KernelSet& kernels, ThreadPool& pool,
                       const kernels::Accumulation& work) {
  constexpr int64_t kTile = 2048;
  constexpr int64_t kTask = 16 * kTile;
  pool.for_each(static_cast<size_t>(ceil_div(work.length, kTask)), [&](size_t task, size_t) {
    std::array<float, kTile> sums;
    std::array<float, kTile> addends;
    const int64_t begin = static_cast<int64_t>(task) * kTask;
    for (int64_t at = begin; at < std::min(work.length, begin + kTask); at += kTile) {
      const int64_t count = std::min(kTile, work.length - at);
      const int64_t offset = at * code_bytes(work.codec);
      std::byte* codes = static_cast<std::byte*>(work.sums) + offset;
      kernels.widen(work.codec, codes, count, 1, sums.data());
      if (work.addends != nullptr) {
        kernels.widen(work.codec, static_cast<const std::byte*>(work.addends) + offset, count, 1,
                      addends.data());
        for (int64_t i = 0; i < count; ++i) sums[i] += addends[i];
      }
      for (int64_t i = 0; i < count; ++i) sums[i] *= work.factor;
      kernels.narrow(work.codec, sums.data(), count, 1, codes);
    }
  });
}

void cast_shard_on_cpu(const kernels::cpu::KernelSet& kernels, const kernels::ShardCast& work,
                       kernels::ShardPass pass) {
  using kernels::ShardPass;
  if (pass == ShardPass::scale || pass == ShardPass::remember) {
    for (int64_t block = 0; block < work.blocks; ++block) scale_block(work, pass, block);
    return;
  }
  const int64_t width = block_columns(work.matrix.scaling);
  for (int64_t at = 0; at < work.length;) {
    const kernels::LogicalIndex place = locate(work.map, at);
    const int64_t column = place.index % work.matrix.columns;
    const int64_t end = at + std::min({work.length - at, place.contiguous,
                                       work.matrix.columns - column, width - column % width});
    uint32_t& bits = *block_at(work, place.index);
    if (pass == ShardPass::quantise) {
      kernels.cast_run(work.matrix, at, end - at, kernels::float_of(bits));
    } else {
      bits = std::max(bits, kernels.measure_run(work.matrix, at, end - at));
    }
    at = end;
  }
}

}  // namespace optbench::backend
