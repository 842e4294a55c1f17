#include "lib/core/io/pickles.h"

#include <fmt/format.h>

#include <set>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench {

bool has_pickle_suffix(const std::filesystem::path& path) {
  static const std::set<std::string> suffixes{".bin", ".ckpt", ".distcp", ".pickle",
                                              ".pkl", ".pt",   ".pth"};
  return suffixes.contains(lowercase(path.extension().string()));
}

std::string pickle_refusal(std::string_view origin) {
  return fmt::format(
      "{} is a pickle checkpoint, which is never opened. Convert it in Python: "
      "safetensors.torch.save_file({{name: tensor.clone() for name, tensor in torch.load(FILE, "
      "weights_only=True).items()}}, 'model.safetensors')",
      origin);
}

void refuse_pickle(std::string_view start, std::string_view origin) {
  const bool is_bare = start.size() >= 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (is_bare || start.starts_with("PK\x03\x04")) throw InputError(pickle_refusal(origin));
}

}  // namespace optbench
