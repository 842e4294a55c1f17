#include "lib/bench/roofline.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>

#include "kernels/random.h"
#include "lib/bench/stream_walk.h"
#include "lib/core/host/host.h"
#include "lib/core/shape.h"
#include "lib/subject/head_start.h"
#include "lib/subject/step_times.h"

namespace optbench::bench {
namespace {

// Streams lie a round number of bytes and a stagger apart. Without the stagger, they could evict
// each other from L1.
constexpr int64_t kRound = int64_t{1} << 20;
constexpr int64_t kStagger = int64_t{69} * 4096 + 1024;

size_t flush_bytes_for(const backend::Description& device) {
  return std::bit_ceil(std::max(size_t{64} << 20, 4 * device.cache_bytes));
}

void walk_on(ThreadPool& pool, const Pass& pass, std::span<std::byte* const> arrays,
             int64_t count) {
  std::vector<int64_t> starts{0};
  while (starts.back() < count) {
    // As the kernels' are; but not shared with them, or a gate would not see a change there.
    const int64_t length =
        std::clamp<int64_t>((count - starts.back()) / 4 / pool.threads(), 1 << 15, 1 << 20);
    starts.push_back(std::min(count, starts.back() + length / kWalkUnit * kWalkUnit));
  }
  pool.for_each(starts.size() - 1, [&](size_t task, size_t /*thread*/) {
    walk_streams(pass, arrays, starts[task], starts[task + 1]);
  });
}

}  // namespace

Roofline::Roofline(std::shared_ptr<backend::Backend> backend, double most_bytes)
    : backend_(std::move(backend)),
      is_gpu_(backend_->describe().backend != "cpu"),
      flush_bytes_(flush_bytes_for(backend_->describe())),
      bytes_(std::max(2 * flush_bytes_,
                      std::min(kRooflineBytes, std::bit_ceil(static_cast<size_t>(most_bytes))))),
      memory_(backend_->allocate(bytes_)),
      all_cores_(is_gpu_ ? 1 : usable_cores()) {
  // Pages that were never written would all be one page, and some memory compresses zeros.
  std::vector<uint64_t> noise(size_t{1} << 17);
  uint64_t state = 0;
  for (uint64_t& word : noise) word = state = kernels::absorb(state, 1);
  const size_t piece = noise.size() * sizeof(uint64_t);
  all_cores_.for_each((bytes_ + piece - 1) / piece, [&](size_t index, size_t) {
    backend_->upload(noise.data(), std::min(piece, bytes_ - index * piece),
                     memory_.get() + index * piece);
  });
  if (!is_gpu_) return;
  // The first round makes the events. In each, the first copy hides the launch of the second.
  double seconds = 0;
  for (int round = 0; round < 2; ++round) {
    copy_spare_memory();
    seconds = subject::time_on(*backend_, [&] { copy_spare_memory(); }).seconds;
  }
  delay_copies_ = static_cast<int>(std::ceil(subject::kHeadStartSeconds / seconds));
}

bool Roofline::needs_flush(const Traffic& traffic) const {
  return traffic.footprint() < static_cast<double>(2 * flush_bytes_);
}

void Roofline::flush_caches() {
  std::byte* const last = memory_.get() + bytes_ - flush_bytes_;
  if (is_gpu_) {
    subject::time_on(*backend_, [&] { copy_spare_memory(); });
  } else {
    walk_on(all_cores_, {{4, Access::read}}, std::span(&last, 1),
            static_cast<int64_t>(flush_bytes_ / 4));
  }
}

void Roofline::delay_device() {
  for (int copy = 0; copy < delay_copies_; ++copy) copy_spare_memory();
}

void Roofline::copy_spare_memory() {
  std::byte* const last = memory_.get() + bytes_ - flush_bytes_;
  backend_->copy(last - flush_bytes_, flush_bytes_, last);
}

double Roofline::seconds_for(const Traffic& traffic, ThreadPool& pool) {
  if (is_gpu_) {
    const double half = traffic.bytes() / 2;
    const size_t bytes = std::clamp<size_t>(static_cast<size_t>(half), 1, bytes_ / 2);
    const auto copy = [&] { backend_->copy(memory_.get(), bytes, memory_.get() + bytes_ / 2); };
    delay_device();
    return subject::time_on(*backend_, copy).seconds * half / static_cast<double>(bytes);
  }
  double seconds = 0;
  for (const auto& [pass, elements] : traffic.elements)
    seconds += seconds_of_pass(pass, elements, pool);
  return seconds;
}

double Roofline::seconds_of_pass(const Pass& pass, int64_t elements, ThreadPool& pool) {
  int64_t width = 0;
  for (const Stream& stream : pass) width += stream.bytes;
  if (width == 0) return 0;
  const int64_t room =
      (static_cast<int64_t>(bytes_) - std::ssize(pass) * (kRound + kStagger)) / width;
  const int64_t count = std::min(ceil_div(elements, kWalkUnit), room / kWalkUnit) * kWalkUnit;
  std::vector<std::byte*> arrays;
  std::byte* next = memory_.get();
  for (const Stream& stream : pass) {
    arrays.push_back(next);
    next += ceil_div(count * stream.bytes, kRound) * kRound + kStagger;
  }
  const auto start = std::chrono::steady_clock::now();
  walk_on(pool, pass, arrays, count);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return taken.count() * std::max(1.0, static_cast<double>(elements) / static_cast<double>(count));
}

}  // namespace optbench::bench
