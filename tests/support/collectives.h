// What every communicator must do, on a back end's memory.
#pragma once

#include <gtest/gtest.h>

#include "lib/backend/backend.h"
#include "lib/comm/communicator.h"
#include "lib/core/dtype.h"

namespace optbench::test {

// Small whole numbers, whose sums are exact in every dtype and in any order.
inline void expect_collectives_work(comm::Communicator& group, backend::Backend& backend) {
  constexpr size_t kPart = 7;
  const auto ranks = static_cast<size_t>(group.size());
  const auto own = static_cast<size_t>(group.rank());
  const auto value = [](size_t rank, size_t i) { return static_cast<float>((3 * rank + i) % 11); };
  for (const auto& entry : {std::pair{DType::fp32, comm::Reduction::sum_fp32},
                            {DType::bf16, comm::Reduction::sum_bf16},
                            {DType::fp16, comm::Reduction::sum_fp16},
                            {DType::fp32, comm::Reduction::max_uint32}}) {
    const DType dtype = entry.first;
    const comm::Reduction reduction = entry.second;
    const size_t part_bytes = byte_size(dtype, kPart);
    const Memory memory = backend.allocate(2 * ranks * part_bytes);
    const auto after = [&](const std::function<void(std::byte*)>& collective) {
      std::vector<float> values(2 * ranks * kPart);
      for (size_t i = 0; i < values.size(); ++i) values[i] = value(own, i);
      std::vector<std::byte> codes(2 * ranks * part_bytes);
      pack_exact(dtype, values, codes.data());
      backend.upload(codes.data(), codes.size(), memory.get());
      collective(memory.get());
      backend.download(memory.get(), codes.size(), codes.data());
      unpack(dtype, codes.data(), values);
      return values;
    };
    const auto gathered =
        after([&](std::byte* data) { group.all_gather("a gather", data, part_bytes); });
    const auto scattered =
        after([&](std::byte* data) { group.reduce_scatter("a scatter", data, kPart, reduction); });
    const auto reduced =
        after([&](std::byte* data) { group.all_reduce("a sum", data, ranks * kPart, reduction); });
    const auto exchanged = after([&](std::byte* data) {
      std::vector<comm::Message> sends;
      std::vector<comm::Message> receives;
      for (size_t peer = 0; peer < ranks; ++peer) {
        sends.push_back({static_cast<int>(peer), data + peer * part_bytes, part_bytes});
        receives.push_back(
            {static_cast<int>(peer), data + (ranks + peer) * part_bytes, part_bytes});
      }
      group.exchange("an exchange", sends, receives);
    });
    for (size_t i = 0; i < ranks * kPart; ++i) {
      float total = 0;
      for (size_t rank = 0; rank < ranks; ++rank)
        total = reduction == comm::Reduction::max_uint32 ? std::max(total, value(rank, i))
                                                         : total + value(rank, i);
      EXPECT_EQ(gathered[i], value(i / kPart, i));
      EXPECT_EQ(reduced[i], total);
      EXPECT_TRUE(i / kPart != own || scattered[i] == total);
      EXPECT_EQ(exchanged[ranks * kPart + i], value(i / kPart, own * kPart + i % kPart));
    }
  }
}

}  // namespace optbench::test
