#include "lib/advise/families.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "lib/advise/stand_in_gradients.h"
#include "lib/suite/case.h"

namespace optbench::advise {
namespace {

// A family that has only the label and the pattern of the one that the tensor belongs to.
Family family_for(const workload::TensorSpec& tensor, bool has_exact_name) {
  Family family;
  family.is_vectors = tensor.grouping_shape().size() < 2;
  if (family.is_vectors) {
    family.label = "vectors";
  } else if (!has_exact_name) {
    family.label = to_text(tensor.shape);
  } else {
    family.label = name_ending(tensor.name);
    // The flags are one string, which must mean the same to a shell and to a split at spaces.
    if (!family.label.empty() && suite::shell_word(family.label) == family.label &&
        family.label.find(',') == std::string::npos)
      family.pattern = "endswith:" + family.label;
  }
  return family;
}

std::vector<Family> all_families(const Evidence& evidence) {
  std::map<std::pair<std::string, Algorithm>, Family> by_label;
  for (size_t index = 0; index < evidence.model.tensors.size(); ++index) {
    const workload::TensorSpec& tensor = evidence.model.tensors[index];
    if (evidence.rules[index] == Algorithm::unknown || element_count(tensor.shape) == 0) continue;
    Family own = family_for(tensor, evidence.has_exact_name[index]);
    own.rule = evidence.rules[index];
    Family& family = by_label.try_emplace({own.label, own.rule}, own).first->second;
    family.tensors.push_back(index);
    family.elements += element_count(tensor.shape);
  }
  std::vector<Family> families;
  families.reserve(by_label.size());
  for (auto& entry : by_label) families.push_back(std::move(entry.second));
  std::ranges::stable_sort(families, std::greater(), &Family::elements);
  return families;
}

// Vectors are few elements, but are the likeliest to need fp32, so they are the last to be merged.
std::vector<Family> with_small_ones_merged(std::vector<Family> all, size_t most) {
  std::vector<Family> kept;
  std::map<Algorithm, Family> rest;
  size_t matrices = 0;
  for (Family& family : all) {
    if (!family.can_be_judged() || (family.is_vectors ? most > 1 : ++matrices + 2 <= most)) {
      kept.push_back(std::move(family));
      continue;
    }
    const auto [place, is_first] = rest.try_emplace(family.rule, family);
    if (is_first) continue;
    Family& merged = place->second;
    merged.label = "the other tensors";
    merged.is_vectors = false;
    merged.pattern.clear();
    merged.tensors.insert(merged.tensors.end(), family.tensors.begin(), family.tensors.end());
    merged.elements += family.elements;
  }
  for (auto& entry : rest) kept.push_back(std::move(entry.second));
  return kept;
}

// At most `most` blocks, evenly spread over those of the parts.
std::vector<BlockPlace> spread_places(const Evidence& evidence, const std::vector<size_t>& parts,
                                      int64_t most) {
  int64_t total = 0;
  for (const size_t part : parts) total += ceil_div(evidence.parts[part].length, kBlock);
  const int64_t count = std::min(total, most);
  std::vector<BlockPlace> places;
  int64_t before = 0;
  for (const size_t part : parts) {
    const int64_t length = evidence.parts[part].length;
    const auto next = [&] { return std::ssize(places) * total / count - before; };
    while (std::ssize(places) < count && next() * kBlock < length)
      places.push_back({part, next() * kBlock, std::min(kBlock, length - next() * kBlock)});
    before += ceil_div(length, kBlock);
  }
  return places;
}

void read_samples(const Evidence& evidence, std::vector<Family>& families) {
  std::vector<std::vector<size_t>> parts_of(evidence.model.tensors.size());
  for (size_t part = 0; part < evidence.parts.size(); ++part)
    parts_of[evidence.parts[part].tensor].push_back(part);
  const auto judged = std::ranges::count_if(families, &Family::can_be_judged);
  std::vector<std::pair<BlockPlace, Family*>> wanted;
  for (Family& family : families) {
    if (!family.can_be_judged()) continue;
    std::vector<size_t> parts;
    for (const size_t tensor : family.tensors)
      parts.insert(parts.end(), parts_of[tensor].begin(), parts_of[tensor].end());
    for (const BlockPlace& place : spread_places(evidence, parts, evidence.most_blocks / judged))
      wanted.emplace_back(place, &family);
  }
  if (wanted.empty()) return;
  std::ranges::sort(
      wanted, {}, [](const auto& entry) { return std::pair(entry.first.part, entry.first.first); });
  std::vector<BlockPlace> places;
  places.reserve(wanted.size());
  for (const auto& entry : wanted) places.push_back(entry.first);
  std::vector<SampledBlock> blocks = evidence.read(places);
  for (size_t index = 0; index < blocks.size(); ++index)
    wanted[index].second->blocks.push_back(std::move(blocks[index]));
}

// A sample in which nothing moves would pass every format, so it gets invented gradients.
void complete_sample(Family& family) {
  constexpr int64_t kMostInventedBlocks = 64;
  std::vector<SampledBlock>& blocks = family.blocks;
  family.has_own_gradients = std::ranges::any_of(blocks, &SampledBlock::has_gradients);
  if (family.has_own_gradients) {
    std::erase_if(blocks, std::not_fn(&SampledBlock::has_gradients));
  } else {
    if (blocks.empty())
      blocks.resize(
          static_cast<size_t>(std::min(kMostInventedBlocks, ceil_div(family.elements, kBlock))));
    for (size_t index = 0; index < blocks.size(); ++index) invent_gradients(index, blocks[index]);
  }
  family.has_own_weights =
      std::ranges::none_of(blocks, [](const SampledBlock& block) { return block.weights.empty(); });
}

}  // namespace

std::string name_ending(const std::string& name) {
  const size_t last = name.rfind('.');
  if (last == std::string::npos || last == 0) return name;
  const size_t before = name.rfind('.', last - 1);
  return before == std::string::npos ? name : name.substr(before + 1);
}

std::vector<Family> sampled_families(const Evidence& evidence, size_t most) {
  std::vector<Family> families = with_small_ones_merged(all_families(evidence), most);
  read_samples(evidence, families);
  for (Family& family : families) {
    if (family.can_be_judged()) complete_sample(family);
  }
  return families;
}

}  // namespace optbench::advise
