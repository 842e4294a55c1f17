#include "tools/optbench/interruption.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "lib/core/errors.h"
#include "lib/core/temporary_folder.h"
#include "lib/subject/python/child_process.h"

namespace optbench::cli {
namespace {

std::array<int, 2> signal_pipe{-1, -1};

void pass_on(int number) {
  const int kept = errno;
  const auto byte = static_cast<char>(number);
  [[maybe_unused]] const ssize_t written = write(signal_pipe[1], &byte, 1);
  errno = kept;
}

const char* signal_name(int number) {
  if (number == SIGHUP) return "SIGHUP";
  return number == SIGINT ? "SIGINT" : "SIGTERM";
}

}  // namespace

Interruption::Interruption(std::function<int(const std::string& signal)> on_signal) {
  if (pipe2(signal_pipe.data(), O_CLOEXEC) != 0) throw ResourceError("cannot make a pipe");
  watcher_ = std::thread([on_signal = std::move(on_signal)] {
    char number = 0;
    while (read(signal_pipe[0], &number, 1) < 0 && errno == EINTR) {
    }
    if (number == 0) return;
    // Its output may be a pipe that nobody reads.
    constexpr unsigned kMostSeconds = 20;
    alarm(kMostSeconds);
    const int status = on_signal(signal_name(number));
    subject::ChildProcess::end_all();
    TemporaryPath::remove_all_in_use();
    std::_Exit(status);
  });
  struct sigaction action {};
  action.sa_handler = &pass_on;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  // Under nohup, SIGHUP is ignored so that the run outlives its terminal.
  struct sigaction inherited {};
  sigaction(SIGHUP, nullptr, &inherited);
  if (inherited.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
}

Interruption::~Interruption() {
  pass_on(0);
  watcher_.join();
}

}  // namespace optbench::cli
