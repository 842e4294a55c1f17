#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "lib/comm/host_values.h"
#include "lib/comm/threads.h"
#include "lib/run/timing/timed_case.h"

namespace optbench::run {
namespace {

enum class Command : uint8_t { none, start, reset, step, sample, end };

// The caller posts a command here, and rank 0 the answer. A lost rank outlives the caller, so the
// case and the options are copies.
struct Mailbox {
  Case test;
  RunOptions options;
  std::mutex mutex = {};
  std::condition_variable changed = {};
  Command command = Command::start;  // none once it is carried out
  bool has_ended = false;
  std::exception_ptr failure = nullptr;
  TimedSetup setup = {};
  bench::Traffic traffic = {};
  int threads = 0;
  subject::StepTimes times = {};
  std::vector<float> state = {};
};

// Rank 0 passes each command on to the others. While there is none it sends `none` now and then, so
// that no waiting rank times out.
Command next_command(Mailbox& mailbox, comm::Communicator& world) {
  Command command = Command::none;
  if (world.rank() == 0) {
    std::unique_lock lock(mailbox.mutex);
    mailbox.changed.wait_for(lock, mailbox.options.timeout / 8,
                             [&] { return mailbox.command != Command::none; });
    command = mailbox.command;
  }
  return comm::gather_values(world, "the wait for a turn", command).front();
}

void serve_commands(Mailbox& mailbox, const comm::Group& world) {
  const std::unique_ptr<TimedCase> rank = make_timed_case(mailbox.test, mailbox.options, world);
  {
    const std::lock_guard lock(mailbox.mutex);
    mailbox.traffic.add(rank->setup.traffic);
    mailbox.threads += rank->setup.threads;
    if (world->rank() == 0) mailbox.setup = rank->setup;
  }
  for (Command command = Command::start; command != Command::end;
       command = next_command(mailbox, *world)) {
    if (command == Command::none) continue;
    if (command == Command::reset) rank->reset();
    const subject::StepTimes times = command == Command::step ? rank->step() : subject::StepTimes{};
    std::vector<float> state =
        command == Command::sample ? rank->sample_state() : std::vector<float>();
    comm::wait_for_all(*world, "the end of a turn");
    if (world->rank() != 0) continue;
    const std::lock_guard lock(mailbox.mutex);
    mailbox.times = times;
    mailbox.state = std::move(state);
    mailbox.command = Command::none;
    mailbox.changed.notify_all();
  }
}

void run_ranks(const std::shared_ptr<Mailbox>& mailbox) {
  std::exception_ptr failure;
  try {
    comm::run_on_threads(
        mailbox->test.config.mesh.world(),
        [mailbox](const comm::Group& world) { serve_commands(*mailbox, world); },
        mailbox->options.timeout);
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mailbox->mutex);
  mailbox->failure = failure;
  mailbox->has_ended = true;
  mailbox->changed.notify_all();
}

class TimedThreads final : public TimedCase {
 public:
  TimedThreads(const Case& test, const RunOptions& options)
      : mailbox_(new Mailbox{test, options}), driver_(&run_ranks, mailbox_) {
    wait();
    setup = mailbox_->setup;
    setup.traffic = mailbox_->traffic;
    setup.threads = mailbox_->threads;
  }
  TimedThreads(const TimedThreads&) = delete;
  TimedThreads& operator=(const TimedThreads&) = delete;
  ~TimedThreads() override { post(Command::end); }

  void reset() override { carry_out(Command::reset); }
  subject::StepTimes step() override { return carry_out(Command::step).times; }
  std::vector<float> sample_state() override { return carry_out(Command::sample).state; }

 private:
  void post(Command command) {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->command = command;
    mailbox_->changed.notify_all();
  }

  void wait() {
    std::unique_lock lock(mailbox_->mutex);
    mailbox_->changed.wait(
        lock, [&] { return mailbox_->command == Command::none || mailbox_->has_ended; });
    if (mailbox_->failure) std::rethrow_exception(mailbox_->failure);
  }

  const Mailbox& carry_out(Command command) {
    post(command);
    wait();
    return *mailbox_;
  }

  std::shared_ptr<Mailbox> mailbox_;
  std::jthread driver_;
};

}  // namespace

std::unique_ptr<TimedCase> make_timed_threads(const Case& test, const RunOptions& options) {
  return std::make_unique<TimedThreads>(test, options);
}

}  // namespace optbench::run
