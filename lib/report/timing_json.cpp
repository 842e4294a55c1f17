#include "lib/report/timing_json.h"
#include "lib/core/errors.h"

namespace optbench::report {
namespace {

Document quartiles_of(const bench::Spread& spread) { return {spread.lower, spread.upper}; }

}  // namespace

void add_timing(const bench::Timing& timing, Document& entry) {
  const auto elements = static_cast<double>(timing.elements);
  const bench::Spread seconds = timing.seconds();
  const std::optional<bench::Spread> fraction = timing.roofline_fraction();
  Document& metrics = entry["metrics"];
  metrics["seconds_per_step"] = seconds.median;
  metrics["seconds_quartiles"] = quartiles_of(seconds);
  metrics["params_per_second"] = elements / seconds.median;
  metrics["bytes_moved"] = static_cast<uint64_t>(timing.bytes_moved);
  metrics["bytes_per_param"] = timing.bytes_moved / elements;
  metrics["roofline_fraction"] = fraction ? Document(fraction->median) : Document();
  metrics["roofline_quartiles"] = fraction ? quartiles_of(*fraction) : Document();
  metrics["resting_bytes"] = timing.memory.resting;
  metrics["peak_bytes"] = timing.memory.peak > 0 ? Document(timing.peak_bytes()) : Document();
  metrics["relative_speed"] = Document::array();
  for (const bench::RelativeSpeed& other : timing.relative) {
    metrics["relative_speed"].push_back({{"to", other.id},
                                         {"ratio", other.ratio.median},
                                         {"quartiles", quartiles_of(other.ratio)}});
  }
  metrics["phases"] = Document::object();

  Document samples{{"first_round", timing.first_round}, {"caches_flushed", timing.flushes_caches},
                   {"elements", timing.elements},       {"threads", timing.threads},
                   {"processor", timing.processor},     {"calibration", timing.calibration}};
  for (const bench::Sample& sample : timing.samples) {
    samples["seconds"].push_back(sample.step.seconds);
    if (fraction) samples["roofline_seconds"].push_back(sample.roofline_seconds);
    if (sample.arithmetic_seconds > 0)
      samples["arithmetic_seconds"].push_back(sample.arithmetic_seconds);
    samples["throttled"].push_back(sample.throttled);
  }
  for (size_t phase = 0; phase < subject::kPhases.size(); ++phase) {
    const std::optional<bench::Spread> spread = timing.phase_seconds(phase);
    if (!spread) continue;
    const std::string name(subject::kPhases.at(phase));
    Document& figures = metrics["phases"][name] = {{"seconds", spread->median}};
    if (const double sent = timing.sent_bytes.at(phase); sent > 0) {
      figures["sent_bytes"] = static_cast<uint64_t>(sent);
      figures["bus_bytes_per_second"] = sent / spread->median;
    }
    for (const bench::Sample& sample : timing.samples)
      samples["phases"][name].push_back(sample.step.phases.at(phase));
  }
  entry["samples"] = std::move(samples);
}

bench::Timing timing_in(const Document& entry) {
  const Document& samples = entry.at("samples");
  const Document& metrics = entry.at("metrics");
  const auto positive = [](const Document& value) {
    if (!(value.get<double>() > 0))
      throw InputError("a time or a size of its samples is not above zero");
    return value.get<double>();
  };
  bench::Timing timing;
  timing.first_round = samples.at("first_round");
  timing.flushes_caches = samples.at("caches_flushed");
  timing.elements = samples.value("elements", metrics.value("elements", int64_t{0}));
  timing.threads = samples.value("threads", 0);
  timing.processor = text_in(samples, "processor");
  timing.calibration = samples.value("calibration", 0);
  timing.bytes_moved = positive(metrics.at("bytes_moved"));
  timing.memory.resting = metrics.at("resting_bytes");
  if (!metrics.at("peak_bytes").is_null()) timing.memory.peak = metrics.at("peak_bytes");
  const auto optional = [&](const char* key, size_t round) {
    return samples.contains(key) ? positive(samples.at(key).at(round)) : 0;
  };
  for (size_t round = 0; round < std::max<size_t>(samples.at("seconds").size(), 1); ++round) {
    timing.samples.push_back({{positive(samples.at("seconds").at(round))},
                              optional("roofline_seconds", round),
                              samples.at("throttled").at(round),
                              optional("arithmetic_seconds", round)});
  }
  return timing;
}

}  // namespace optbench::report
