#include "lib/comm/mesh.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "lib/core/errors.h"
#include "lib/core/text.h"

namespace optbench::comm {
namespace {

struct Axis {
  int stride = 1;
  int size = 1;

  int coordinate(int rank) const { return rank / stride % size; }
};

// The one or two axes along which a group's ranks differ, the one with the smaller stride first.
std::array<Axis, 2> axes_of(const Mesh& m, GroupKind kind) {
  const int data = m.cp * m.dp;
  const Axis stages{m.tp * data, m.pp};
  const Axis none;
  const std::array<Axis, 2> by_kind[] = {
      {Axis{1, m.tp}, none},                   // tp
      {Axis{m.tp, m.cp}, none},                // cp
      {Axis{m.tp * m.cp, m.dp}, none},         // dp
      {stages, none},                          // pp
      {Axis{m.tp, m.ep}, none},                // ep
      {Axis{m.tp, data}, none},                // dp_cp
      {Axis{1, m.tp}, stages},                 // mp
      {Axis{m.tp * m.ep, data / m.ep}, none},  // expt_dp
      {Axis{1, m.tp * m.ep}, stages},          // tp_ep_pp
  };
  return by_kind[static_cast<size_t>(kind)];
}

std::array<std::pair<const char*, int>, 5> factors_of(const Mesh& m) {
  return {{{"tp", m.tp}, {"cp", m.cp}, {"dp", m.dp}, {"pp", m.pp}, {"ep", m.ep}}};
}

}  // namespace

std::string_view name_of(GroupKind kind) {
  constexpr std::array kNames{"tp", "cp", "dp", "pp", "ep", "dp_cp", "mp", "expt_dp", "tp_ep_pp"};
  return kNames.at(static_cast<size_t>(kind));
}

int Mesh::size(GroupKind kind) const {
  const auto [fast, slow] = axes_of(*this, kind);
  return fast.size * slow.size;
}

int Mesh::index(GroupKind kind, int rank) const {
  const auto [fast, slow] = axes_of(*this, kind);
  return fast.coordinate(rank) + fast.size * slow.coordinate(rank);
}

int Mesh::leader(GroupKind kind, int rank) const {
  const auto [fast, slow] = axes_of(*this, kind);
  return rank - fast.coordinate(rank) * fast.stride - slow.coordinate(rank) * slow.stride;
}

std::vector<int> Mesh::members(GroupKind kind, int rank) const {
  const auto [fast, slow] = axes_of(*this, kind);
  std::vector<int> ranks(static_cast<size_t>(size(kind)), leader(kind, rank));
  int member = 0;
  for (int& other : ranks) {
    other += member % fast.size * fast.stride + member / fast.size * slow.stride;
    ++member;
  }
  return ranks;
}

std::string Mesh::describe() const {
  std::vector<std::string> parts;
  for (const auto& [name, factor] : factors_of(*this)) {
    if (factor > 1 && name != std::string_view("ep"))
      parts.push_back(fmt::format("{} {}", name, factor));
  }
  if (parts.empty()) return "one rank";
  return fmt::format("{}{}", fmt::join(parts, " x "), ep > 1 ? fmt::format(" with ep {}", ep) : "");
}

void validate(const Mesh& mesh) {
  for (const auto& [name, factor] : factors_of(mesh)) {
    if (factor < 1) throw InputError(fmt::format("{} must be at least 1, not {}", name, factor));
  }
  if (static_cast<double>(mesh.tp) * mesh.cp * mesh.dp * mesh.pp > kMaxRanks)
    throw InputError(
        fmt::format("{} is more than {} ranks", mesh.describe(), with_commas(kMaxRanks)));
  if (mesh.cp * mesh.dp % mesh.ep != 0) {
    throw InputError(
        fmt::format("ep {} does not divide dp x cp, which is {}", mesh.ep, mesh.cp * mesh.dp));
  }
}

}  // namespace optbench::comm
