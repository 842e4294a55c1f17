// The names and metadata of a trace file; docs/reports.md describes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "lib/core/safetensors.h"
#include "lib/subject/step.h"

namespace optbench::subject {

std::string trace_file_name(int64_t iteration);

// The folder's step files, by iteration. Empty if there is no such folder.
std::map<int64_t, std::filesystem::path> trace_files(const std::filesystem::path& folder);

// As "before/exp_avg/NAME".
std::string state_key(std::string_view when, Slot slot, const std::string& name);

// A scaled state is saved decoded.
inline DType saved_dtype(const SlotFormat& format) {
  return format.scaled || format.dtype == DType::fp8 ? DType::fp32 : format.dtype;
}

Metadata trace_metadata(const RunLayout& layout, const StepHeader& header,
                        const std::string& producer);

struct TraceStep {
  StepHeader header;
  std::vector<TensorRecord> tensors;  // in the order of their groups
  DType math = DType::fp32;
};

// Throws InputError, naming the file and the key, for what is malformed or cannot be judged.
TraceStep parse_trace_step(const SafetensorsReader& file);

}  // namespace optbench::subject
