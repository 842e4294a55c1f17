// Loading a pickle runs the code in it, so PyTorch's own checkpoints are never opened.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace optbench {

bool has_pickle_suffix(const std::filesystem::path& path);

// Says how to convert it.
std::string pickle_refusal(std::string_view origin);

// Throws InputError if a file's first bytes are those of a pickle, bare or zipped.
void refuse_pickle(std::string_view start, std::string_view origin);

}  // namespace optbench
