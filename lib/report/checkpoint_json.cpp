#include "lib/report/checkpoint_json.h"

namespace optbench::report {

Document checkpoint_json(const verify::CheckpointHealth& health) {
  Document config{{"checkpoint", health.place.string()},
                  {"kind", health.kind},
                  {"rules", health.rules},
                  {"world", health.ranks}};
  if (health.step) config["step"] = *health.step;
  return config;
}

Document saved_tensors_json(const verify::CheckpointHealth& health) {
  Document list = Document::array();
  for (const verify::TensorHealth& tensor : health.tensors) {
    Document entry{{"name", tensor.name},
                   {"exact_name", tensor.has_exact_name},
                   {"shape", tensor.shape},
                   {"group", tensor.group}};
    if (tensor.count) entry["step"] = *tensor.count;
    for (const auto& [key, format] : tensor.formats) entry["formats"][key] = format;
    for (const auto& [key, value] : {std::pair{"weight_rms", tensor.weight_rms},
                                     {"direction_rms", tensor.direction_rms},
                                     {"update_rms", tensor.update_rms},
                                     {"ratio", tensor.ratio},
                                     {"ratio_limit", tensor.ratio_limit},
                                     {"stalled", tensor.stalled},
                                     {"underflowed", tensor.underflowed}}) {
      if (value) entry[key] = number(*value);
    }
    list.push_back(std::move(entry));
  }
  return list;
}

Document checkpoint_diff_json(const subject::CheckpointIndex& first,
                              const subject::CheckpointIndex& second,
                              const verify::CheckpointDifference& difference) {
  Document result{
      {"format", "optbench-checkpoint-diff"},
      {"version", 1},
      {"checkpoints", Document::array()},
      {"verdict", name_of(difference.verdict())},
      {"steps_apart", difference.is_reversed ? -difference.steps_apart : difference.steps_apart},
      {"tensors", difference.tensors},
      {"compared", difference.compared},
      {"differences", Document::array()},
      {"doubts", difference.doubts},
      {"notes", difference.notes},
      {"not_compared", difference.not_compared}};
  for (const subject::CheckpointIndex* index : {&first, &second})
    result["checkpoints"].push_back({{"checkpoint", index->place.string()}, {"kind", index->kind}});
  for (const verify::StateDifference& one : difference.differences)
    result["differences"].push_back({{"kind", one.kind},
                                     {"tensor", text_or_null(one.tensor)},
                                     {"state", text_or_null(one.array)},
                                     {"text", one.text}});
  return result;
}

}  // namespace optbench::report
