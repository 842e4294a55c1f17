#include "lib/subject/digest.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/core/hasher.h"
#include "lib/core/host/thread_pool.h"

namespace optbench::subject {
namespace {

// The hash is one serial stream, so one thread hashes a batch of values while the others read and
// decode the next batch.
class DigestPipeline {
 public:
  static constexpr int64_t kLongestRun = 1 << 15;
  static constexpr size_t kBatchLength = 16 * size_t{kLongestRun};

  DigestPipeline(const StateReader& subject, int threads) : subject_(subject), pool_(threads) {}

  void add(size_t tensor, Slot slot, int64_t begin, int64_t length) {
    runs_.push_back({tensor, slot, begin, length_, static_cast<size_t>(length)});
    length_ += static_cast<size_t>(length);
    if (length_ >= kBatchLength) advance();
  }

  std::string finish() {
    advance();
    hash_.add(std::as_bytes(std::span(hashing_)));
    return hash_.hex();
  }

 private:
  struct Run {
    size_t tensor;
    Slot slot;
    int64_t begin;
    size_t offset;  // in its batch
    size_t length;
  };

  void advance() {
    reading_.resize(length_);
    pool_.for_each(1 + runs_.size(), [&](size_t task, size_t /*thread*/) {
      task == 0 ? hash_.add(std::as_bytes(std::span(hashing_))) : read(runs_[task - 1]);
    });
    std::swap(reading_, hashing_);
    runs_.clear();
    length_ = 0;
  }

  void read(const Run& run) {
    constexpr auto kOneNan = std::bit_cast<float>(0x7FC00000);
    const std::span<float> values = std::span(reading_).subspan(run.offset, run.length);
    subject_.read_state(run.tensor, run.slot, run.begin, values);
    for (float& value : values) value = std::isnan(value) ? kOneNan : value;
  }

  const StateReader& subject_;
  ThreadPool pool_;
  Hasher hash_;
  std::vector<Run> runs_;  // of the batch that is read next
  size_t length_ = 0;      // of those runs
  std::vector<float> reading_;
  std::vector<float> hashing_;
};

}  // namespace

std::string state_digest(const StateReader& subject, const RunLayout& layout) {
  constexpr int64_t kRun = DigestPipeline::kLongestRun;
  // Over ranks each read is a collective, so the reads must come in order from one thread.
  const bool is_serial = layout.peers != nullptr || layout.elements < 4 * kRun;
  DigestPipeline pipeline(subject, is_serial ? 1 : static_cast<int>(layout.threads));
  for (size_t index = 0; index < layout.tensors.size(); ++index) {
    const TensorRecord& tensor = layout.tensors[index];
    const int64_t length = element_count(tensor.shape);
    for (const Slot slot : kSlots) {
      for (int64_t begin = 0; tensor.storage.has(slot) && begin < length; begin += kRun)
        pipeline.add(index, slot, begin, std::min(kRun, length - begin));
    }
  }
  return pipeline.finish();
}

}  // namespace optbench::subject
