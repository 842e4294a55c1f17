// Rebuilds a rank's piece of state from pieces that were saved under another layout.
#pragma once

#include <span>

#include "lib/core/precision.h"
#include "lib/optim/distributed/sharded_state.h"

namespace optbench::optim {

// False only if the two pieces certainly have no element in common.
bool may_overlap(const Piece& a, const Piece& b);

// Fills the arrays of `wanted`, which must have their sizes, from saved pieces of its tensor. Codes
// and scales are copied where each scale covers the same elements as before; elsewhere the values
// are rounded to nearest under fresh scales. Throws InputError if the pieces are malformed or leave
// an element out.
void assemble(const Storage& storage, std::span<const SavedPiece* const> saved, SavedPiece& wanted);

}  // namespace optbench::optim
