// A checkpoint as a case of `optbench check`.
#pragma once

#include "lib/core/host/thread_pool.h"
#include "lib/run/case_result.h"
#include "lib/subject/checkpoint/python_checkpoint.h"
#include "lib/verify/allowances.h"

namespace optbench::run {

// Its id is the place.
Case case_of_checkpoint(const std::string& place);

// `flags` are for the command that reproduces it. Throws InputError if it cannot be read.
CaseResult check_checkpoint(const Case& test, subject::PythonReader& reader,
                            const verify::Allowances& allowances, const std::string& flags,
                            ThreadPool& pool);

}  // namespace optbench::run
