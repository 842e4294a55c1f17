#include "lib/report/timing_json.h"

namespace optbench::report {
namespace {

using nlohmann::ordered_json;

ordered_json quartiles_of(const bench::Spread& spread) { return {spread.lower, spread.upper}; }

}  // namespace

void add_timing(const bench::Timing& timing, ordered_json& entry) {
  const auto elements = static_cast<double>(timing.elements);
  const bench::Spread seconds = timing.seconds();
  const std::optional<bench::Spread> fraction = timing.roofline_fraction();
  ordered_json& metrics = entry["metrics"];
  metrics["seconds_per_step"] = seconds.median;
  metrics["seconds_quartiles"] = quartiles_of(seconds);
  metrics["params_per_second"] = elements / seconds.median;
  metrics["bytes_moved"] = static_cast<uint64_t>(timing.bytes_moved);
  metrics["bytes_per_param"] = timing.bytes_moved / elements;
  metrics["roofline_fraction"] = fraction ? ordered_json(fraction->median) : ordered_json();
  metrics["roofline_quartiles"] = fraction ? quartiles_of(*fraction) : ordered_json();
  metrics["resting_bytes"] = timing.memory.resting;
  metrics["peak_bytes"] =
      timing.memory.peak > 0 ? ordered_json(timing.peak_bytes()) : ordered_json();
  metrics["relative_speed"] = ordered_json::array();
  for (const bench::RelativeSpeed& other : timing.relative) {
    metrics["relative_speed"].push_back({{"to", other.id},
                                         {"ratio", other.ratio.median},
                                         {"quartiles", quartiles_of(other.ratio)}});
  }
  metrics["phases"] = ordered_json::object();

  ordered_json samples{{"first_round", timing.first_round},
                       {"steps_per_sample", timing.steps_per_sample},
                       {"caches_flushed", timing.flushes_caches}};
  for (const bench::Sample& sample : timing.samples) {
    samples["seconds"].push_back(sample.step.seconds);
    if (fraction) samples["roofline_seconds"].push_back(sample.roofline_seconds);
    samples["throttled"].push_back(sample.throttled);
  }
  for (size_t phase = 0; phase < subject::kPhases.size(); ++phase) {
    const std::optional<bench::Spread> spread = timing.phase_seconds(phase);
    if (!spread) continue;
    const std::string name(subject::kPhases.at(phase));
    ordered_json& figures = metrics["phases"][name] = {{"seconds", spread->median}};
    if (const double sent = timing.sent_bytes.at(phase); sent > 0) {
      figures["sent_bytes"] = static_cast<uint64_t>(sent);
      figures["bus_bytes_per_second"] = sent / spread->median;
    }
    for (const bench::Sample& sample : timing.samples)
      samples["phases"][name].push_back(sample.step.phases.at(phase));
  }
  entry["samples"] = std::move(samples);
}

}  // namespace optbench::report
