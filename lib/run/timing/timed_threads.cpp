#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "lib/comm/host_values.h"
#include "lib/comm/threads.h"
#include "lib/run/timing/timed_ranks.h"

namespace optbench::suite {
namespace {

enum class Order : uint8_t { none, start, reset, step, sample, end };

// What the caller and the ranks share. A lost rank outlives the caller, so it holds copies.
struct Desk {
  Case test;
  RunOptions options;
  std::mutex mutex = {};
  std::condition_variable changed = {};
  Order order = Order::start;  // none once it is carried out
  bool has_ended = false;
  std::exception_ptr failure = nullptr;
  TimedSetup setup = {};
  bench::Traffic traffic = {};
  int threads = 0;
  subject::StepTimes times = {};
  std::vector<float> state = {};
};

// Rank 0 passes on each order; or `none` now and then, so that no rank is taken for lost.
Order next_order(Desk& desk, comm::Communicator& world) {
  Order order = Order::none;
  if (world.rank() == 0) {
    std::unique_lock lock(desk.mutex);
    desk.changed.wait_for(lock, desk.options.timeout / 8,
                          [&] { return desk.order != Order::none; });
    order = desk.order;
  }
  return comm::gather_values(world, "the wait for a turn", order).front();
}

void serve_orders(Desk& desk, const comm::Group& world) {
  const std::unique_ptr<TimedCase> rank = make_timed_rank(desk.test, desk.options, world);
  {
    const std::lock_guard lock(desk.mutex);
    desk.traffic.add(rank->setup.traffic);
    desk.threads += rank->setup.threads;
    if (world->rank() == 0) desk.setup = rank->setup;
  }
  for (Order order = Order::start; order != Order::end; order = next_order(desk, *world)) {
    if (order == Order::none) continue;
    if (order == Order::reset) rank->reset();
    const subject::StepTimes times = order == Order::step ? rank->step() : subject::StepTimes{};
    std::vector<float> state = order == Order::sample ? rank->sample_state() : std::vector<float>();
    comm::wait_for_all(*world, "the end of a turn");
    if (world->rank() != 0) continue;
    const std::lock_guard lock(desk.mutex);
    desk.times = times;
    desk.state = std::move(state);
    desk.order = Order::none;
    desk.changed.notify_all();
  }
}

void run_desk(const std::shared_ptr<Desk>& desk) {
  std::exception_ptr failure;
  try {
    comm::run_on_threads(
        desk->test.config.mesh.world(),
        [desk](const comm::Group& world) { serve_orders(*desk, world); }, desk->options.timeout);
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(desk->mutex);
  desk->failure = failure;
  desk->has_ended = true;
  desk->changed.notify_all();
}

class TimedThreads final : public TimedCase {
 public:
  TimedThreads(const Case& test, const RunOptions& options)
      : desk_(new Desk{test, options}), driver_(&run_desk, desk_) {
    wait();
    setup = desk_->setup;
    setup.traffic = desk_->traffic;
    setup.threads = desk_->threads;
  }
  TimedThreads(const TimedThreads&) = delete;
  TimedThreads& operator=(const TimedThreads&) = delete;
  ~TimedThreads() override { post(Order::end); }

  void reset() override { carry_out(Order::reset); }
  subject::StepTimes step() override { return carry_out(Order::step).times; }
  std::vector<float> sample_state() override { return carry_out(Order::sample).state; }

 private:
  void post(Order order) {
    const std::lock_guard lock(desk_->mutex);
    desk_->order = order;
    desk_->changed.notify_all();
  }

  void wait() {
    std::unique_lock lock(desk_->mutex);
    desk_->changed.wait(lock, [&] { return desk_->order == Order::none || desk_->has_ended; });
    if (desk_->failure) std::rethrow_exception(desk_->failure);
  }

  const Desk& carry_out(Order order) {
    post(order);
    wait();
    return *desk_;
  }

  std::shared_ptr<Desk> desk_;
  std::jthread driver_;
};

}  // namespace

std::unique_ptr<TimedCase> make_timed_threads(const Case& test, const RunOptions& options) {
  return std::make_unique<TimedThreads>(test, options);
}

}  // namespace optbench::suite
