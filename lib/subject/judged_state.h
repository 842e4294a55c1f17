// What one rank's checks read of a distributed optimizer.
#pragma once

#include <map>

#include "lib/subject/holdings.h"

namespace optbench::subject {

// Reads the pieces that Holdings::judged_by gives this rank. Most are the rank's own. A tensor that
// is judged whole, and that several ranks share, is a copy that is joined from their pieces.
class JudgedState final : public StateReader {
 public:
  // Collective, like `refresh`. The arguments must outlive this.
  JudgedState(const RunLayout& layout, const Holdings& holdings, const RankSubject& subject);

  // Joins the copies again, after a step.
  void refresh();

  void read_state(size_t tensor, Slot slot, int64_t begin, std::span<float> values) const override;
  void read_gradient(size_t tensor, int64_t begin, std::span<float> values) const;

 private:
  struct Joined {
    std::vector<float> gradient;
    PerSlot<std::vector<float>> state;
  };

  // With no slot, it joins the gradient.
  void join(size_t tensor, std::optional<Slot> slot);

  const RunLayout& layout_;
  const Holdings& holdings_;
  const RankSubject& subject_;
  std::map<size_t, Joined> joined_;
};

}  // namespace optbench::subject
