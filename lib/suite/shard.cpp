#include "lib/suite/shard.h"

#include <fmt/format.h>

#include <utility>

#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/text.h"

namespace optbench::suite {

void keep_shard(const std::string& text, Selection& selection) {
  const std::vector<std::string> parts = split(text, '/');
  Shard& shard = selection.shard.emplace(
      Shard{parse_unsigned(parts.front()).value_or(0), parse_unsigned(parts.back()).value_or(0)});
  if (parts.size() != 2 || shard.index < 1 || shard.index > shard.count ||
      shard.count > kMostShards)
    throw InputError(fmt::format("--shard: {} is not I/N, with I from 1 to N and N up to {}",
                                 quote(text), with_commas(kMostShards)));
  Hasher hash;
  size_t position = 0;
  // In turns, so that each shard has its share of a suite's slow cases.
  for (Case& test : std::exchange(selection.cases, {})) {
    hash.add(std::as_bytes(std::span(test.id.c_str(), test.id.size() + 1)));
    if (position++ % shard.count == shard.index - 1) {
      selection.cases.push_back(std::move(test));
    } else {
      shard.others.push_back(test.id);
    }
  }
  shard.sweep = hash.hex();
}

}  // namespace optbench::suite
