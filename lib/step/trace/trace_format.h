// The names and metadata of a trace file; docs/traces.md describes them.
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

// Of a folder, or one file. Empty if there are none. Throws InputError for a safetensors file that
// starts like a step's and is not named as one, so that none is passed over.
TraceFiles trace_files(const std::filesystem::path& place);

// As "before/exp_avg/NAME".
std::string state_key(std::string_view when, Slot slot, const std::string& name);

// A scaled state is saved decoded.
inline DType saved_dtype(const SlotFormat& format) {
  return format.scaled || format.dtype == DType::fp8 ? DType::fp32 : format.dtype;
}

Metadata trace_metadata(const RunLayout& layout, const StepHeader& header,
                        const std::string& producer);

}  // namespace optbench::subject
