#include "lib/subject/holdings.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>

#include "lib/core/text.h"
#include "lib/optim/distributed/buffer_layout.h"

namespace optbench::subject {
namespace {

struct Claim {
  size_t tensor = 0;
  Piece piece;
  Piece shard;
  bool keeps_blocks = true;
};

class CopiesByPiece {
 public:
  void add(const Piece& piece, int rank) {
    if (piece.length == 0) return;
    const ElementMap& map = piece.elements;
    Holdings::Copies& copies = copies_[{map.base, map.first, map.stride, map.run, piece.length}];
    copies.piece = piece;
    copies.ranks.push_back(rank);
  }

  std::vector<Holdings::Copies> list(size_t turn) {
    std::vector<Holdings::Copies> all;
    for (auto& entry : copies_) {
      Holdings::Copies& copies = all.emplace_back(std::move(entry.second));
      copies.judge = copies.ranks[turn % copies.ranks.size()];
    }
    return all;
  }

 private:
  std::map<std::array<int64_t, 5>, Holdings::Copies> copies_;
};

std::vector<Piece> pieces_in(const std::vector<Holdings::Copies>& all) {
  std::vector<Piece> pieces;
  pieces.reserve(all.size());
  for (const Holdings::Copies& copies : all) pieces.push_back(copies.piece);
  return pieces;
}

std::vector<Claim> claims_of(const std::vector<TensorRecord>& tensors, const RankSubject& subject) {
  std::vector<Claim> claims;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const TensorShard* shard = subject.shard(tensor);
    if (shard == nullptr) continue;
    claims.push_back({tensor,
                      subject.piece(tensor),
                      {shard->elements, shard->length()},
                      optim::keeps_state_blocks(*shard, tensors[tensor].storage)});
  }
  return claims;
}

}  // namespace

Holdings::Holdings(comm::Communicator& peers, const std::vector<TensorRecord>& tensors,
                   const RankSubject& subject)
    : tensors_(tensors.size()) {
  std::vector<CopiesByPiece> pieces(tensors.size());
  std::vector<CopiesByPiece> shards(tensors.size());
  int rank = 0;
  for (const std::vector<Claim>& claims :
       comm::gather_lists(peers, "the list of pieces", claims_of(tensors, subject))) {
    for (const Claim& claim : claims) {
      pieces[claim.tensor].add(claim.piece, rank);
      shards[claim.tensor].add(claim.shard, rank);
      tensors_[claim.tensor].keeps_blocks = claim.keeps_blocks;
    }
    ++rank;
  }
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    tensors_[tensor].pieces = pieces[tensor].list(tensor);
    tensors_[tensor].shards = shards[tensor].list(tensor);
    tensors_[tensor].length = element_count(tensors[tensor].shape);
    if (const std::vector<Copies>& all = tensors_[tensor].pieces;
        all.size() > 1 && tensors[tensor].storage.rule().reach != Reach::element)
      tensors_[tensor].judge_of_whole = all[tensor % all.size()].judge;
    std::vector<Piece> distinct = pieces_in(tensors_[tensor].pieces);
    const std::string fault = coverage_error(distinct, element_count(tensors[tensor].shape));
    if (!fault.empty())
      throw std::runtime_error(
          fmt::format("the ranks' pieces of {} are wrong: {}", quote(tensors[tensor].name), fault));
  }
}

Piece Holdings::judged_by(size_t tensor, int rank) const {
  if (const std::optional<int> judge = judge_of_whole(tensor))
    return {{}, judge == rank ? tensors_[tensor].length : 0};
  for (const Copies& copies : pieces(tensor)) {
    if (copies.judge == rank) return copies.piece;
  }
  return {};
}

int Holdings::judge_of(size_t tensor, int64_t element) const {
  for (const Copies& copies : pieces(tensor)) {
    const auto& [map, length] = copies.piece;
    if (map.count_before(element + 1, length) > map.count_before(element, length))
      return copies.judge;
  }
  return 0;
}

std::vector<Piece> Holdings::scale_ranges(size_t tensor, const SlotFormat& format) const {
  if (!format.scaled) return {};
  const bool is_whole = format.block == kPerTensor
                            ? pieces(tensor).size() <= 1
                            : tensors_[tensor].keeps_blocks || shards(tensor).size() <= 1;
  if (is_whole) return {};
  return pieces_in(format.block == kPerTensor ? pieces(tensor) : shards(tensor));
}

void GatheredState::read_state(size_t tensor, Slot slot, int64_t begin,
                               std::span<float> values) const {
  gather_logical(
      peers_, holdings_.pieces(tensor), 0, {begin, std::ssize(values)}, values,
      [&](int64_t first, std::span<float> own) { pieces_.read_state(tensor, slot, first, own); });
}

void gather_logical(comm::Communicator& peers, const std::vector<Holdings::Copies>& pieces,
                    int root, const optim::Range& range, std::span<float> values,
                    const std::function<void(int64_t begin, std::span<float>)>& read_own) {
  const int64_t begin = range.begin;
  std::vector<float> own;
  std::vector<comm::Message> sends;
  std::deque<std::pair<ElementMap, std::vector<float>>> parts;
  std::vector<comm::Message> receives;
  for (const Holdings::Copies& copies : pieces) {
    const auto& [map, length] = copies.piece;
    const int64_t first = map.count_before(begin, length);
    const auto count = static_cast<size_t>(map.count_before(begin + range.length, length) - first);
    if (count > 0 && copies.judge == peers.rank()) {
      own.resize(count);
      read_own(first, own);
      sends.push_back({root, own.data(), count * sizeof(float)});
    }
    if (count > 0 && peers.rank() == root)
      receives.push_back({copies.judge, parts.emplace_back(map.from(first), count).second.data(),
                          count * sizeof(float)});
  }
  peers.exchange("the gather of logical state", sends, receives);
  for (const auto& [map, part] : parts) {
    map.for_each_run(std::span(part), [&](int64_t first, std::span<const float> run) {
      std::copy(run.begin(), run.end(), values.begin() + (first - begin));
    });
  }
}

}  // namespace optbench::subject
