// What the drift probes of one command share. Cases that differ only in their layout, for example,
// have the same probes.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "lib/subject/drive/replay.h"
#include "lib/verify/findings.h"

namespace optbench::run {

// Makes each key's value once. Several threads may ask, and one waits only for its own key.
template <class Value>
class OncePerKey {
 public:
  template <class Make>
  Value get(const std::string& key, Make make) {
    std::unique_lock finding(mutex_);
    Entry& entry = entries_[key];
    finding.unlock();
    const std::lock_guard making(entry.mutex);
    if (!entry.value) entry.value = make();
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

struct ProbeCache {
  OncePerKey<verify::DriftRun> runs;
  OncePerKey<std::shared_ptr<const subject::Replay>> thinned_replays;
};

}  // namespace optbench::run
