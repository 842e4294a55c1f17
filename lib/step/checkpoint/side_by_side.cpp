#include "lib/step/checkpoint/side_by_side.h"

namespace optbench::subject {
namespace {

// A stretch of a few arrays stays in L2 while several loops pass over it.
constexpr int64_t kStretchLength = 1 << 14;

class ReadWindow {
 public:
  ReadWindow(std::span<const Bundle> bundles, ThreadPool& pool) : bundles_(bundles), pool_(pool) {}

  // How many more elements of each of that many arrays fit, in whole stretches.
  int64_t room_for(int64_t lanes) const {
    return (Checkpoint::kWindow - used_) / lanes / kStretchLength * kStretchLength;
  }

  void add(size_t bundle, int64_t first, int64_t count) {
    parts_.push_back({bundle, first, count});
    for (const Lane& lane : bundles_[bundle]) {
      source_of(lane).ranges.push_back({lane.array, first, count});
      used_ += count;
    }
  }

  // Reads what was added, and leaves the window empty.
  std::vector<Stretch> take() {
    pool_.for_each(sources_.size(), [&](size_t index, size_t) {
      Source& source = sources_[index];
      source.values = source.checkpoint->read(source.ranges);
    });
    std::vector<Stretch> stretches;
    for (const Part& part : parts_) {
      std::vector<std::span<const float>> lanes;
      for (const Lane& lane : bundles_[part.bundle]) {
        Source& source = source_of(lane);
        lanes.push_back(source.values.at(source.taken++));
      }
      for (int64_t at = 0; at < part.count; at += kStretchLength) {
        stretches.push_back({part.bundle, part.first + at, lanes});
        const auto count = static_cast<size_t>(std::min(kStretchLength, part.count - at));
        for (std::span<const float>& lane : stretches.back().lanes)
          lane = lane.subspan(static_cast<size_t>(at), count);
      }
    }
    parts_.clear();
    sources_.clear();
    used_ = 0;
    return stretches;
  }

 private:
  struct Part {
    size_t bundle;
    int64_t first;
    int64_t count;
  };

  struct Source {
    Checkpoint* checkpoint;
    std::vector<ArrayRange> ranges = {};
    std::vector<std::span<const float>> values = {};
    size_t taken = 0;
  };

  Source& source_of(const Lane& lane) {
    const auto found = std::ranges::find(sources_, lane.checkpoint, &Source::checkpoint);
    return found != sources_.end() ? *found : sources_.emplace_back(Source{lane.checkpoint});
  }

  std::span<const Bundle> bundles_;
  ThreadPool& pool_;
  std::vector<Part> parts_;
  std::vector<Source> sources_;
  int64_t used_ = 0;
};

}  // namespace

void for_each_window(std::span<const Bundle> bundles, ThreadPool& pool,
                     const std::function<void(std::span<const Stretch>)>& visit) {
  ReadWindow window(bundles, pool);
  for (size_t index = 0; index < bundles.size(); ++index) {
    const Bundle& bundle = bundles[index];
    int64_t length = bundle.empty() ? 0 : kMaxElements;
    for (const Lane& lane : bundle) length = std::min(length, lane.array->length());
    for (int64_t first = 0; first < length;) {
      if (window.room_for(std::ssize(bundle)) == 0) visit(window.take());
      const int64_t count = std::min(length - first, window.room_for(std::ssize(bundle)));
      window.add(index, first, count);
      first += count;
    }
  }
  visit(window.take());
}

}  // namespace optbench::subject
