#include "lib/subject/python/child_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "lib/core/io/file.h"

namespace optbench::subject {
namespace {

constexpr int kChildSocket = 3;
constexpr int kCannotRun = 127;

// Ample for a child to kill its workers, and for the system to take back their memory.
constexpr comm::Seconds kTimeToExit{5};

std::mutex live_children_mutex;
std::set<const ChildProcess*> live_children;

// The last lines of a child's output. If Python dumped its stacks, returns the lines before the
// dump and the crashed thread's innermost calls, which the rest of the dump would crowd out.
std::string output_excerpt(const std::filesystem::path& log) {
  constexpr uint64_t kMostBytes = 1 << 17;
  constexpr ptrdiff_t kMostLines = 6;
  constexpr size_t kMostFrames = 8;
  constexpr size_t kLongestLine = 300;
  const InputFile file(log);
  std::string text(std::min(file.size(), kMostBytes), ' ');
  file.read(file.size() - text.size(), std::as_writable_bytes(std::span(text)));
  std::vector<std::string> lines = split(text, '\n');
  std::erase(lines, "");
  const auto dump = std::find_if(lines.begin(), lines.end(), [](const std::string& line) {
    return line.ends_with("(most recent call first):");
  });
  auto frame = std::find_if(dump, lines.end(), [](const std::string& line) {
    return line.starts_with("Current thread");
  });
  if (frame == lines.end()) frame = dump;
  std::vector<std::string> shown(dump - std::min(dump - lines.begin(), kMostLines), dump);
  for (size_t count = 0; frame != lines.end() && count < kMostFrames; ++count) {
    if (++frame == lines.end() || !frame->starts_with("File ")) break;
    shown.push_back(*frame);
  }
  std::string words;
  for (const std::string& line : shown)
    words += (words.empty() ? "" : " | ") + line.substr(0, kLongestLine);
  return words;
}

// Does not reap the child, since its id must not be reused before its process group is killed.
bool has_exited(pid_t pid) {
  siginfo_t info{};
  return waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
         info.si_pid != 0;
}

void wait_for_exit(pid_t pid) {
  const comm::Clock::time_point start = comm::Clock::now();
  while (!has_exited(pid) && comm::Clock::now() - start < kTimeToExit)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

}  // namespace

ChildProcess::ChildProcess(const std::vector<std::string>& command, std::string title)
    : title_(std::move(title)) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  const std::string log = folder_.path() / "output";
  const std::string complaint = fmt::format("cannot run {}\n", quote(command.front()));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw ResourceError(fmt::format("cannot make a socket: {}", std::strerror(errno)));
  const std::lock_guard lock(live_children_mutex);
  pid_ = fork();
  if (pid_ == 0) {
    // Other threads may have held locks at the fork, so only system calls are safe here. A process
    // group of its own lets the child's compilers and workers be killed with it.
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int channel = fcntl(ends[1], F_DUPFD_CLOEXEC, kChildSocket + 1);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), STDOUT_FILENO);
    dup2(STDOUT_FILENO, STDERR_FILENO);
    dup2(channel, kChildSocket);
    execvp(words[0], words.data());
    [[maybe_unused]] const ssize_t written =
        write(STDERR_FILENO, complaint.data(), complaint.size());
    _exit(kCannotRun);
  }
  const int error = errno;
  close(ends[1]);
  socket_ = ends[0];
  if (pid_ > 0) {
    live_children.insert(this);
    return;
  }
  close(socket_);
  throw ResourceError(fmt::format("cannot start a process: {}", std::strerror(error)));
}

void ChildProcess::hang_up() const {
  shutdown(socket_, SHUT_RDWR);
  kill(-pid_, SIGCONT);
  wait_for_exit(pid_);
  kill(-pid_, SIGKILL);
  kill(pid_, SIGKILL);
}

void ChildProcess::end_all() {
  live_children_mutex.lock();
  for (const ChildProcess* child : live_children) child->hang_up();
}

int ChildProcess::end() {
  if (pid_ <= 0) return 0;
  const std::lock_guard lock(live_children_mutex);
  live_children.erase(this);
  hang_up();
  close(socket_);
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return status;
}

void ChildProcess::pause() const {
  if (is_alive()) kill(-pid_, SIGSTOP);
}

void ChildProcess::fail(const std::string& what, const std::string& doing) const {
  std::error_code ignored;
  const std::filesystem::path log = folder_.path() / "output";
  const std::string output = std::filesystem::exists(log, ignored) ? output_excerpt(log) : "";
  throw ResourceError(fmt::format("{} {} {}{}", title_, what, doing,
                                  output.empty() ? "" : "; its last output: " + output));
}

std::string ChildProcess::ask(const std::string& line, comm::Seconds timeout,
                              const std::string& doing) {
  if (!is_alive()) fail("had ended", doing);
  kill(-pid_, SIGCONT);
  const std::string request = line + "\n";
  const comm::Clock::time_point start = comm::Clock::now();
  const auto waited = [&] { return comm::Seconds(comm::Clock::now() - start); };
  size_t sent = 0;
  std::string answer;
  while (!answer.ends_with('\n')) {
    if (waited() > timeout) {
      // On this signal a Python subject prints its stack, and dies.
      kill(-pid_, SIGUSR1);
      wait_for_exit(pid_);
      end();
      fail(fmt::format("gave no answer for {:g} s (--timeout)", timeout.count()), doing);
    }
    const bool sends = sent < request.size();
    pollfd channel{socket_, static_cast<int16_t>(sends ? POLLOUT : POLLIN), 0};
    // A worker that the child forked may keep the socket open after the child has died.
    if (poll(&channel, 1, 100) <= 0) {
      if (has_exited(pid_)) break;
      continue;
    }
    std::array<char, 65536> bytes{};
    const ssize_t count = sends ? send(socket_, request.data() + sent, request.size() - sent,
                                       MSG_NOSIGNAL | MSG_DONTWAIT)
                                : recv(socket_, bytes.data(), bytes.size(), 0);
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (count <= 0) break;
    if (sends) {
      sent += static_cast<size_t>(count);
    } else {
      answer.append(bytes.data(), static_cast<size_t>(count));
    }
  }
  if (answer.ends_with('\n')) return answer;
  // The socket closes a moment before the child's exit status is known.
  wait_for_exit(pid_);
  const int status = end();
  fail(WIFSIGNALED(status)
           ? fmt::format("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)))
           : fmt::format("exited with status {}", WEXITSTATUS(status)),
       doing);
}

}  // namespace optbench::subject
