#include "tools/optbench/standard_output.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <iostream>
#include <system_error>

namespace optbench::cli {
namespace {

std::atomic<int> output_error = 0;

bool is_output_lost() { return output_error != 0 && output_error != EPIPE; }

// It has no buffer, so the thread that answers a signal may print beside the main one.
class WatchedOutput final : public std::streambuf {
 protected:
  std::streamsize xsputn(const char* text, std::streamsize count) override {
    for (std::streamsize sent = 0; sent < count && output_error == 0;) {
      const ssize_t done = write(STDOUT_FILENO, text + sent, static_cast<size_t>(count - sent));
      if (done >= 0) {
        sent += done;
      } else if (errno == EAGAIN) {
        pollfd output{STDOUT_FILENO, POLLOUT, 0};
        poll(&output, 1, -1);
      } else if (errno != EINTR) {
        output_error = errno;
      }
    }
    return is_output_lost() ? 0 : count;
  }

  int_type overflow(int_type letter) override {
    if (traits_type::eq_int_type(letter, traits_type::eof())) return traits_type::not_eof(letter);
    const char byte = traits_type::to_char_type(letter);
    return xsputn(&byte, 1) == 1 ? letter : traits_type::eof();
  }
};

}  // namespace

void watch_standard_output() {
  // The next file to be opened would take a closed stream's descriptor, and get its text. One that
  // is open only for reading holds the place, and still refuses every write.
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // It is never destroyed, since std::cout is flushed after the static objects are gone.
  static auto* const output = new WatchedOutput;
  std::cout.rdbuf(output);
}

run::ExitStatus unless_output_was_lost(run::ExitStatus status) {
  if (!is_output_lost() || status == run::ExitStatus::bad_input) return status;
  static std::atomic<bool> has_complained = false;
  if (!has_complained.exchange(true))
    std::cerr << "optbench: cannot write to standard output: "
              << std::generic_category().message(output_error) << '\n';
  return graver(status, run::ExitStatus::no_verdict);
}

}  // namespace optbench::cli
