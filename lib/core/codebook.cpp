#include "lib/core/codebook.h"

#include <algorithm>
#include <cmath>

namespace optbench {
namespace {

// Edge `index` of equal cells from 0.1 to 1, as torch.linspace computes it on a processor with a
// fused multiply-add: from whichever end is nearer.
float cell_edge(int index, int cells) {
  const float width = (1 - 0.1F) / static_cast<float>(cells);
  return 2 * index < cells ? std::fma(width, static_cast<float>(index), 0.1F)
                           : std::fma(-width, static_cast<float>(cells - index), 1.0F);
}

// Each decade has twice the cells of the one below it, and a code in the middle of each cell. First
// moments take the signed table, and second moments the unsigned one. The signed table has no -1,
// so it stores a block's largest magnitude 0.7% too small if that value is negative.
//
// These are torchao 0.18's tables on a processor with a fused multiply-add. Without one, 42 of its
// signed and 31 of its unsigned values differ in their last bits. optbench also departs from
// torchao and bitsandbytes in these ways:
//
// - They leave a tensor of under 4,096 elements unquantised. torchao also leaves one whose length
//   is no multiple of 256, where optbench and bitsandbytes have a short last block.
// - An infinity or a NaN makes their whole block NaN. Here an infinity takes the largest code of
//   its sign, and a NaN that of zero. The weight is computed first, and so still shows either.
// - On a GPU, bitsandbytes keeps the sign of a tiny first moment, which here may round to zero.
std::shared_ptr<const Codebook> make_dynamic_codebook(bool is_signed) {
  Codebook book{.codes = {0, 1}, .least_scale = 1e-12};
  int cells = is_signed ? 1 : 2;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    for (int cell = 0; cell < cells; ++cell) {
      const float code = decade * ((cell_edge(cell, cells) + cell_edge(cell + 1, cells)) / 2);
      book.codes.push_back(code);
      if (is_signed) book.codes.push_back(-code);
    }
    cells *= 2;
  }
  std::ranges::sort(book.codes);
  return std::make_shared<const Codebook>(std::move(book));
}

}  // namespace

std::shared_ptr<const Codebook> dynamic_codebook(bool is_signed) {
  static const std::shared_ptr<const Codebook> with_sign = make_dynamic_codebook(true);
  static const std::shared_ptr<const Codebook> without_sign = make_dynamic_codebook(false);
  return is_signed ? with_sign : without_sign;
}

}  // namespace optbench
