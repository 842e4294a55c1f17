#include "tools/optbench/watch/job_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "lib/core/errors.h"
#include "lib/core/host/installation.h"
#include "lib/core/io/json.h"
#include "lib/core/text.h"

namespace optbench::cli {
namespace {

// A path need not be UTF-8. Python decodes a variable as it does a path, so the bytes stay raw.
std::string path_as_json(const std::filesystem::path& path) {
  std::string text = "\"";
  for (const char letter : path.string()) {
    const auto byte = static_cast<unsigned char>(letter);
    text += byte < ' ' || letter == '"' || letter == '\\' ? fmt::format("\\u{:04x}", byte)
                                                          : std::string(1, letter);
  }
  return text + '"';
}

// An empty entry would stand for the current folder, so a lone entry has no colon.
std::string python_path_with_startup() {
  const char* given = std::getenv("PYTHONPATH");
  const std::string startup = startup_folder().string();
  return given == nullptr || *given == '\0' ? startup : startup + ":" + given;
}

std::vector<std::string> job_environment(const RecorderSettings& settings) {
  std::vector<std::string> variables{
      "PYTHONPATH=" + python_path_with_startup(),
      fmt::format(
          R"(OPTBENCH_WATCH={{"folder": {}, "steps": {}, "variants": {}, "id": {}, )"
          R"("matrix_elements": {}}})",
          path_as_json(std::filesystem::absolute(settings.folder)),
          to_json_text(settings.steps ? Json(*settings.steps) : Json()),
          to_json_text(Json(settings.variants)), settings.watch,
          to_json_text(settings.matrix_elements ? Json(*settings.matrix_elements) : Json()))};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (!variable.starts_with("PYTHONPATH=") && !variable.starts_with("OPTBENCH_WATCH="))
      variables.emplace_back(variable);
  }
  return variables;
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1, nullptr);
  for (size_t index = 0; index < texts.size(); ++index) pointers[index] = texts[index].data();
  return pointers;
}

}  // namespace

std::filesystem::path startup_folder() {
  std::filesystem::path folder = library_file().parent_path() / "python/optbench/startup";
  std::error_code ignored;
  if (!std::filesystem::exists(folder / "sitecustomize.py", ignored))
    throw ResourceError(fmt::format("this installation lacks its Python package: {} is not there",
                                    quote((folder / "sitecustomize.py").string())));
  if (folder.string().find(':') != std::string::npos)
    throw ResourceError(fmt::format("PYTHONPATH cannot name {}: install optbench where no colon is",
                                    quote(folder.string())));
  return folder;
}

pid_t start_job(const std::vector<std::string>& command, const RecorderSettings& settings,
                bool yields_output, const JobSignals& signals) {
  std::vector<std::string> words = command;
  std::vector<std::string> variables = job_environment(settings);
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(variables);
  // A successful exec closes this pipe, and one that fails sends its errno.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw ResourceError("cannot make a pipe");
  const pid_t job = fork();
  if (job == 0) {
    signals.restore_inherited();
    if (yields_output) dup2(STDERR_FILENO, STDOUT_FILENO);
    execvpe(arguments[0], arguments.data(), environment.data());
    const int error = errno;
    [[maybe_unused]] const ssize_t written = write(ends[1], &error, sizeof error);
    _exit(EXIT_FAILURE);
  }
  int error = job < 0 ? errno : 0;
  close(ends[1]);
  if (job > 0 && read(ends[0], &error, sizeof error) > 0) waitpid(job, nullptr, 0);
  close(ends[0]);
  if (error != 0)
    throw InputError(fmt::format("cannot start {}: {}", quote(command.front()),
                                 std::generic_category().message(error)));
  return job;
}

std::string failure_in_words(int status) {
  if (WIFSIGNALED(status)) return "was ended by " + name_of_signal(WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : fmt::format("exited with status {}", WEXITSTATUS(status));
}

}  // namespace optbench::cli
