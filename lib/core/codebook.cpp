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

// Each decade has twice the cells of the one below it, and a code in the middle of each cell.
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
