// Parameter names and shapes of known architectures, as Hugging Face stores them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/workload/model.h"

namespace optbench::workload {

struct TransformerSizes {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t feed_forward = 0;
  bool tied_head = false;

  int64_t positions = 0;  // GPT-2 only; the fields below are for the Llama family

  int64_t query_width = 0;  // heads x head size
  int64_t key_width = 0;
  int64_t head_norm_width = 0;  // 0: no norm on queries and keys
  int64_t experts = 0;          // 0: one dense feed-forward network
  bool qkv_bias = false;
  bool output_bias = false;
  bool feed_forward_bias = false;
};

Model gpt2_model(const TransformerSizes& sizes);
Model llama_model(const TransformerSizes& sizes);

std::vector<std::string> built_in_model_names();
Model built_in_model(const std::string& name);

}  // namespace optbench::workload
