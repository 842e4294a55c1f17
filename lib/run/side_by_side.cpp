#include "lib/run/side_by_side.h"

#include "lib/run/backend_choice.h"

namespace optbench::suite {

bool can_run_beside_others(const Case& test) {
  // Each then takes well under 100 MiB.
  constexpr int64_t kMostElements = int64_t{1} << 20;
  const CaseConfig& config = test.config;
  return test.model->elements() <= kMostElements && !config.is_foreign() && !config.has_ranks() &&
         !config.replay && config.fault == nullptr && !wants_gpu(config);
}

SideBySide::SideBySide(std::vector<size_t> positions, int jobs,
                       std::function<CaseResult(size_t position)> run)
    : positions_(std::move(positions)), run_(std::move(run)) {
  for (int job = 0; job < std::min<int64_t>(jobs, std::ssize(positions_)); ++job)
    workers_.emplace_back(&SideBySide::work, this);
}

SideBySide::~SideBySide() {
  const std::lock_guard lock(mutex_);
  next_ = positions_.size();
}

void SideBySide::work() {
  std::unique_lock lock(mutex_);
  while (next_ < positions_.size()) {
    const size_t position = positions_[next_++];
    lock.unlock();
    CaseResult result = run_(position);
    lock.lock();
    results_.emplace(position, std::move(result));
    finished_.notify_one();
  }
}

CaseResult SideBySide::take(size_t position) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return results_.contains(position); });
  return std::move(results_.extract(position).mapped());
}

}  // namespace optbench::suite
