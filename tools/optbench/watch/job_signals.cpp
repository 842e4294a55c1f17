#include "tools/optbench/watch/job_signals.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "lib/core/errors.h"

namespace optbench::cli {
namespace {

// Slurm and systemd signal a job's processes one by one, so the witness may get its signal later.
constexpr std::chrono::milliseconds kTimeToReachGroup{50};

std::array<std::optional<sighandler_t>, NSIG> inherited_dispositions;

uint64_t bit_of_signal(int number) { return uint64_t{1} << (number - 1); }

std::optional<uint64_t> signals_pending_in(pid_t process) {
  if (process < 0) return std::nullopt;
  std::ifstream status(fmt::format("/proc/{}/status", process));
  uint64_t pending = 0;
  for (std::string word; status >> word;) {
    if (word == "ShdPnd:" && status >> std::hex >> pending) return pending;
  }
  return std::nullopt;
}

std::optional<siginfo_t> take_signal(const sigset_t& set, std::chrono::milliseconds time) {
  const timespec timeout{time.count() / 1000, time.count() % 1000 * 1'000'000};
  siginfo_t info{};
  return sigtimedwait(&set, &info, &timeout) > 0 ? std::optional(info) : std::nullopt;
}

// The witness is cat, and no fork of this program, which `pkill optbench` would signal too.
pid_t start_witness(int input) {
  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  std::string name = "cat";
  const std::array<char*, 2> words{name.data(), nullptr};
  pid_t witness = -1;
  if (posix_spawn(&witness, "/bin/cat", &actions, nullptr, words.data(), &words[1]) != 0 &&
      posix_spawnp(&witness, "cat", &actions, nullptr, words.data(), &words[1]) != 0)
    witness = -1;
  posix_spawn_file_actions_destroy(&actions);
  return witness;
}

void end_witness(pid_t witness, int input) {
  if (input >= 0) close(input);
  if (witness < 0) return;
  kill(witness, SIGKILL);
  waitpid(witness, nullptr, 0);
}

// The best guess with no witness. A terminal signals its whole foreground group, except that a
// hang-up goes to the session's leader.
bool is_from_terminal(const siginfo_t& info) {
  return info.si_code == SI_KERNEL && (info.si_signo != SIGHUP || getsid(0) != getpid());
}

}  // namespace

void set_own_disposition(int number, sighandler_t disposition) {
  const sighandler_t old = std::signal(number, disposition);
  std::optional<sighandler_t>& inherited = inherited_dispositions.at(static_cast<size_t>(number));
  if (!inherited) inherited = old;
}

std::string name_of_signal(int number) {
  static const std::map<int, const char*> names{
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"},
      {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"},
      {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}};
  return names.contains(number) ? names.at(number) : fmt::format("signal {}", number);
}

JobSignals::JobSignals() {
  // With SIGCHLD ignored, the system would discard the job's status.
  set_own_disposition(SIGCHLD, SIG_DFL);
  sigemptyset(&relayed_);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    sigaddset(&relayed_, number);
  sigset_t blocked = relayed_;
  sigaddset(&blocked, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &blocked, &inherited_mask_);
}

JobSignals::~JobSignals() { end_witness(witness_, witness_input_); }

void JobSignals::restore_inherited() const {
  for (size_t number = 1; number < inherited_dispositions.size(); ++number) {
    if (const std::optional<sighandler_t>& inherited = inherited_dispositions[number])
      std::signal(static_cast<int>(number), *inherited);
  }
  pthread_sigmask(SIG_SETMASK, &inherited_mask_, nullptr);
}

std::optional<uint64_t> JobSignals::replace_witness() {
  std::array<int, 2> ends{-1, -1};
  const pid_t fresh = pipe2(ends.data(), O_CLOEXEC) == 0 ? start_witness(ends[0]) : -1;
  if (ends[0] >= 0) close(ends[0]);
  const std::optional<uint64_t> pending = signals_pending_in(witness_);
  end_witness(std::exchange(witness_, fresh), std::exchange(witness_input_, ends[1]));
  return pending;
}

void JobSignals::relay(const siginfo_t& first, pid_t job) {
  std::this_thread::sleep_for(kTimeToReachGroup);
  const std::optional<uint64_t> witnessed = replace_witness();
  std::map<int, siginfo_t> received{{first.si_signo, first}};
  while (const std::optional<siginfo_t> info = take_signal(relayed_, {}))
    received.emplace(info->si_signo, *info);
  for (const auto& [number, info] : received) {
    const bool reached_group =
        witnessed ? (*witnessed & bit_of_signal(number)) != 0 : is_from_terminal(info);
    if (!reached_group || getpgid(job) != getpgrp()) kill(job, number);
  }
}

int JobSignals::relay_until_end(pid_t job) {
  constexpr std::chrono::seconds kTick{1};
  // The witness starts after the job, since a signal from before that did not reach the job.
  replace_witness();
  sigset_t awaited = relayed_;
  sigaddset(&awaited, SIGCHLD);
  for (bool was_stray = false;;) {
    int status = 0;
    const pid_t ended = waitpid(job, &status, WNOHANG);
    if (ended < 0) throw ResourceError("cannot wait for the command");
    if (ended == job) return status;
    const std::optional<siginfo_t> info = take_signal(awaited, kTick);
    if (info && info->si_signo != SIGCHLD) relay(*info, job);
    // A signal that only the witness got would make the next of its kind look like the group's.
    const bool is_stray = !info && signals_pending_in(witness_).value_or(0) != 0;
    if (std::exchange(was_stray, is_stray) && is_stray) replace_witness();
  }
}

std::optional<int> JobSignals::await_request_to_stop(std::chrono::milliseconds time) const {
  const std::optional<siginfo_t> info = take_signal(relayed_, time);
  if (!info) return std::nullopt;
  const int number = info->si_signo;
  struct sigaction action {};
  sigaction(number, nullptr, &action);
  const bool stops = number == SIGINT || number == SIGTERM || number == SIGQUIT;
  return stops && action.sa_handler != SIG_IGN ? std::optional(number) : std::nullopt;
}

}  // namespace optbench::cli
