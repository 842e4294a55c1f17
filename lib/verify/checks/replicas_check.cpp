#include "lib/verify/checks/replicas_check.h"

#include <algorithm>
#include <map>
#include <utility>

#include "lib/verify/checks/trace/job_checks.h"
#include "lib/verify/verifier.h"

namespace optbench::verify {
namespace {

using subject::Holdings;

// Of one array, for all ranks together; it bounds the memory that a comparison takes.
constexpr int64_t kRoundLength = 1 << 20;

// One array of a tensor: the parameter's shard, or a piece's state or gradient.
struct Array {
  size_t tensor;
  std::optional<Slot> slot;  // empty: the gradient
};

class ReplicaComparison {
 public:
  ReplicaComparison(const RunLayout& layout, const subject::RankSubject& subject,
                    const StepHeader& header, Mismatches& mismatches)
      : layout_(layout), subject_(subject), header_(header), mismatches_(mismatches) {}

  // Every rank must add the same arrays, so that all end their rounds together.
  void add(const Array& array, const std::vector<Holdings::Copies>& all) {
    int64_t longest = 0;
    const Holdings::Copies* own = nullptr;
    for (const Holdings::Copies& copies : all) {
      if (copies.ranks.size() == 1) continue;
      longest = std::max(longest, copies.piece.length);
      if (std::binary_search(copies.ranks.begin(), copies.ranks.end(), header_.rank)) own = &copies;
    }
    for (int64_t begin = 0; begin < longest; begin += kRoundLength) {
      if (own != nullptr && begin < own->piece.length) add_stretch(array, *own, begin);
      load_ += std::min(kRoundLength, longest - begin);
      if (load_ >= kRoundLength) finish_round();
    }
  }

  void finish_round() {
    if (std::exchange(load_, 0) == 0) return;
    layout_.peers->exchange("the comparison of replicas", messages_for(outgoing_),
                            messages_for(incoming_));
    for (const Stretch& stretch : stretches_) {
      const std::span<const float> theirs(incoming_[stretch.peer].data() + stretch.offset,
                                          stretch.values.size());
      mismatches_.compare(theirs, stretch.values, stretch.array.tensor, [&](size_t i) {
        const std::string_view state = stretch.array.slot ? name_of(*stretch.array.slot) : "grad";
        const std::string& name = layout_.tensors[stretch.array.tensor].name;
        const int64_t element = stretch.elements.logical(static_cast<int64_t>(i));
        Failure failure{header_.iteration, header_.rank,     name, element, std::string(state),
                        theirs[i],         stretch.values[i]};
        failure.against = stretch.peer;
        return failure;
      });
    }
    stretches_.clear();
    outgoing_.clear();
    incoming_.clear();
  }

 private:
  struct Stretch {
    Array array;
    ElementMap elements;
    std::vector<float> values;
    int peer;
    size_t offset;  // in what that peer sends
  };

  static std::vector<comm::Message> messages_for(std::map<int, std::vector<float>>& by_peer) {
    std::vector<comm::Message> messages;
    messages.reserve(by_peer.size());
    for (auto& [peer, values] : by_peer)
      messages.push_back({peer, values.data(), values.size() * sizeof(float)});
    return messages;
  }

  void add_stretch(const Array& array, const Holdings::Copies& copies, int64_t begin) {
    std::vector<float> values(
        static_cast<size_t>(std::min(kRoundLength, copies.piece.length - begin)));
    if (!array.slot) {
      subject_.read_gradient(array.tensor, begin, values);
    } else if (array.slot == Slot::param) {
      subject_.read_shard(array.tensor, begin, values);
    } else {
      subject_.read_state(array.tensor, *array.slot, begin, values);
    }
    const auto self = std::lower_bound(copies.ranks.begin(), copies.ranks.end(), header_.rank);
    if (self + 1 != copies.ranks.end())
      outgoing_[self[1]].insert(outgoing_[self[1]].end(), values.begin(), values.end());
    if (self == copies.ranks.begin()) return;
    std::vector<float>& incoming = incoming_[self[-1]];
    const size_t offset = incoming.size();
    incoming.resize(offset + values.size());
    stretches_.push_back(
        {array, copies.piece.elements.from(begin), std::move(values), self[-1], offset});
  }

  const RunLayout& layout_;
  const subject::RankSubject& subject_;
  const StepHeader& header_;
  Mismatches& mismatches_;
  int64_t load_ = 0;
  std::vector<Stretch> stretches_;
  std::map<int, std::vector<float>> outgoing_;  // by peer, like the next
  std::map<int, std::vector<float>> incoming_;
};

class ReplicasCheck final : public Check {
 public:
  explicit ReplicasCheck(const LiveRanks& ranks) : ranks_(ranks) {}

  void end_step(const StepHeader& header) override {
    if (header.own_report && header.rank > 0) {
      mismatches_.compare(header, header.report, *header.own_report, "");
      mismatches_.add_compared(1);
    }
    compare_replicas(layout_, ranks_.holdings, ranks_.subject, header, true, mismatches_);
  }

  void conclude(Findings& findings) const override {
    findings.checks.push_back(mismatches_.bitwise_result("replicas", layout_));
  }

 private:
  const LiveRanks& ranks_;
  const RunLayout& layout_ = ranks_.run.layout();
  Mismatches mismatches_;
};

}  // namespace

void compare_replicas(const RunLayout& layout, const Holdings& holdings,
                      const subject::RankSubject& subject, const StepHeader& header,
                      bool with_gradients, Mismatches& mismatches) {
  ReplicaComparison comparison(layout, subject, header, mismatches);
  for (size_t tensor = 0; tensor < layout.tensors.size(); ++tensor) {
    if (layout.tensors[tensor].frozen) continue;
    if (with_gradients && header.steps[tensor] > 0)
      comparison.add({tensor, std::nullopt}, holdings.pieces(tensor));
    for (const Slot slot : kSlots) {
      if (slot != Slot::param && layout.tensors[tensor].storage.has(slot))
        comparison.add({tensor, slot}, holdings.pieces(tensor));
    }
    comparison.add({tensor, Slot::param}, holdings.shards(tensor));
  }
  comparison.finish_round();
}

void add_replicas_check(CheckSet& set) {
  add_trace_replicas_check(set);
  if (set.inputs.ranks != nullptr) set.add<ReplicasCheck>(*set.inputs.ranks);
}

}  // namespace optbench::verify
