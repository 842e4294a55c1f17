#pragma once

#include <string>

#include "lib/verify/findings.h"

namespace optbench::report {

// An fp32 value's bits, such as 0x3f800000; any other as a hexadecimal float.
std::string hexadecimal(double value);

// As "step 3, rank 0, exp_avg of fc.weight[17]".
std::string location_of(const verify::Failure& failure);

// In decimal and in hex.
std::string value_text(double value);

}  // namespace optbench::report
