// Tables of values that 8-bit codes index.
#pragma once

#include <memory>
#include <vector>

namespace optbench {

// A block's values are divided by their largest magnitude, and each becomes one of the codes.
struct Codebook {
  std::vector<float> codes;  // ascending, within [-1, 1]
  double least_scale = 0;
  // The spacing of a table that values are looked up in, in place of a search.
  double resolution = 0;

  bool is_signed() const { return codes.front() < 0; }
  bool operator==(const Codebook&) const = default;
};

// The block length of bitsandbytes and torchao.
inline constexpr int kCodebookBlock = 256;

// The 256 values of bitsandbytes and torchao, which the library stores too: the signed table for
// first moments, and the unsigned one for second moments.
std::shared_ptr<const Codebook> dynamic_codebook(bool is_signed);

}  // namespace optbench
