#pragma once

#include <string>

#include "lib/report/terminal/text_layout.h"
#include "lib/run/case_result.h"

namespace optbench::report {

// An fp32 value's bits, such as 0x3f800000; any other as a hexadecimal float.
std::string hexadecimal(double value);

// As "step 3, rank 0, exp_avg of fc.weight[17]".
std::string location_of(const verify::Failure& failure);

// A result's failed checks with their causes, or else its reason.
std::string failure_details(const run::CaseResult& result, LayOut lay_out = &paragraph);

// The command that runs the case again. It stays on one line, so that it can be copied.
std::string repro_text(const run::CaseResult& result);

// A value in decimal and in hexadecimal.
std::string value_text(double value);

}  // namespace optbench::report
