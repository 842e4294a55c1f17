// The names and metadata of a trace file; docs/trace.schema.json describes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "lib/core/io/safetensors.h"
#include "lib/step/step.h"

namespace optbench::subject {

std::string trace_file_name(int64_t iteration, std::optional<int> rank = std::nullopt);

// By iteration, and then by the rank in the file's name, or else 0.
using TraceFiles = std::map<int64_t, std::map<int, std::filesystem::path>>;

// Lists the step files in a folder, or the one file given. Throws InputError for a safetensors file
// whose name starts like a step's but is malformed, so that no step is silently ignored.
TraceFiles trace_files(const std::filesystem::path& place);

// The name of a saved array, such as "before/exp_avg/NAME".
std::string state_key(std::string_view when, Slot slot, const std::string& name);

// A scaled state is saved decoded, as fp32.
inline DType saved_dtype(const SlotFormat& format) {
  return format.scaled || format.split || traits(format.dtype).needs_scale ? DType::fp32
                                                                           : format.dtype;
}

Metadata trace_metadata(const RunLayout& layout, const StepHeader& header,
                        const std::string& producer);

}  // namespace optbench::subject
