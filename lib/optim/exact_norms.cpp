#include "lib/optim/exact_norms.h"

#include <algorithm>
#include <array>

#include "kernels/exact_sum.h"
#include "kernels/grad_norm.h"
#include "lib/comm/host_values.h"

namespace optbench::optim {

std::span<double> ExactNorms::begin(int64_t count, comm::Communicator* group) {
  group_ = group;
  norms_.resize(static_cast<size_t>(count));
  sums_.assign(norms_.size() * static_cast<size_t>(group == nullptr ? 1 : group->size()), 0);
  const auto rank = static_cast<size_t>(group == nullptr ? 0 : group->rank());
  return std::span(sums_).subspan(rank * norms_.size(), norms_.size());
}

std::span<const float> ExactNorms::finish(int64_t depth,
                                          const std::function<Terms(int64_t sum)>& terms_of) {
  const size_t count = norms_.size();
  if (group_ != nullptr) {
    group_->host().all_gather(kSumsGather, sums_.data(), count * sizeof(double));
    depth += group_->size();
  }
  for (size_t index = 0; index < count; ++index) {
    // All ranks add in one order, so they agree on which sums to take again.
    double sum = 0;
    for (size_t part = index; part < sums_.size(); part += count) sum += sums_[part];
    if (kernels::needs_exact_sum(sum, depth, 1))
      sum = exact_sum(terms_of(static_cast<int64_t>(index)));
    norms_[index] = kernels::norm_of(sum, 1);
  }
  return norms_;
}

// The values are finite, or else no sum of them would have been in doubt.
double ExactNorms::exact_sum(const Terms& terms) const {
  kernels::ExactSum own{};
  std::array<float, 8192> piece;
  for (int64_t begin = 0; begin < terms.count; begin += std::ssize(piece)) {
    const auto values = std::span(piece).first(
        static_cast<size_t>(std::min(std::ssize(piece), terms.count - begin)));
    terms.source(begin, values);
    for (const float value : values) {
      const kernels::SquareDigits square = kernels::square_digits(value);
      for (int digit = 0; digit < 3; ++digit)
        own.digit[square.first + digit] += square.digit[digit];
    }
    kernels::propagate_carries(own);
  }
  if (group_ == nullptr) return kernels::round_to_double(own);
  kernels::ExactSum all{};
  for (const kernels::ExactSum& part :
       comm::gather_values(*group_, "an exact sum of squares", own)) {
    for (int digit = 0; digit < kernels::kExactDigits; ++digit)
      all.digit[digit] += part.digit[digit];
  }
  return kernels::round_to_double(all);
}

}  // namespace optbench::optim
