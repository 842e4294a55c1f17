#pragma once

// Has the compiler build a plain loop once per x86 vector width and pick one at load time. Without
// fast math and contraction, that changes no result. Sanitizers start too late for the dispatch.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && \
    !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define OPTBENCH_VECTORISED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define OPTBENCH_VECTORISED
#endif
