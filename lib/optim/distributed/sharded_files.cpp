// A sharded checkpoint is a folder with a manifest, checkpoint.json, and a `shards-*` folder. Each
// save writes a new shards folder, commits it by replacing the manifest, and only then removes the
// older one.
//
// The manifest has the `format` optbench-sharded-checkpoint, the `version` 1, a `content` and its
// XXH3-128 `checksum`. The content has the `sharding_type`, the `mesh`, the name of the `shards`
// folder, the `progress` (the metadata that checkpoint_file.cpp lists) and the `pieces`.
//
// A piece has its tensor's `name` and logical `shape`, the `rank` that wrote it, and the keys of
// its `arrays` with their `checksum`. For i below `length` and j = `first` + i, its element i is
// the logical element (j / `run`) * `stride` + `base` + j % `run`.
//
// The shards folder has rank-N.safetensors for each rank that wrote a piece. Its arrays are named
// as in checkpoint_file.cpp, with "@" and the piece's `first` appended. A loading rank reads whole
// pieces, so it needs host memory for all those that overlap its own.
#include "lib/optim/distributed/sharded_files.h"

#include <fmt/format.h>

#include <random>

#include "lib/comm/host_values.h"
#include "lib/core/errors.h"
#include "lib/core/hasher.h"
#include "lib/core/io/json.h"
#include "lib/core/io/safetensors.h"
#include "lib/core/text.h"
#include "lib/optim/progress_metadata.h"
#include "lib/optim/saved_state.h"

namespace optbench::optim {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormat = "optbench-sharded-checkpoint";
constexpr std::string_view kShardsPrefix = "shards-";
constexpr size_t kLargestManifest = size_t{1} << 30;

bool is_shards_name(const std::string& name) {
  return name.size() == kShardsPrefix.size() + 16 && name.starts_with(kShardsPrefix) &&
         name.find_first_not_of("0123456789abcdef", kShardsPrefix.size()) == std::string::npos;
}

std::string file_name(int rank) { return fmt::format("rank-{}.safetensors", rank); }

std::string array_name(const SavedPiece& saved, const std::string& key) {
  return fmt::format("{}/{}@{}", key, saved.name, saved.piece.elements.first);
}

std::string checksum_of(const std::string& text) {
  Hasher hash;
  hash.add(std::as_bytes(std::span(text)));
  return hash.hex();
}

std::string checksum_of(const SavedPiece& saved) {
  Hasher hash;
  for (const auto& entry : saved.arrays) hash.add(entry.second.bytes);
  return hash.hex();
}

// Writes this rank's file, and returns its pieces' entries for the manifest.
Json write_pieces(const ShardedStateDict& state, const fs::path& shards, int rank) {
  Json listed = Json::array();
  std::vector<SafetensorsWriter::Entry> entries;
  std::vector<const RawArray*> arrays;
  for (const SavedPiece& saved : state.pieces) {
    if (saved.is_replica || saved.piece.length == 0) continue;
    const ElementMap& map = saved.piece.elements;
    listed.push_back({{"name", saved.name},
                      {"shape", saved.shape},
                      {"stride", map.stride},
                      {"base", map.base},
                      {"run", map.run},
                      {"first", map.first},
                      {"length", saved.piece.length},
                      {"keeps_blocks", saved.keeps_blocks},
                      {"model_rank", saved.model_rank},
                      {"rank", rank},
                      {"checksum", checksum_of(saved)}});
    for (const auto& [key, array] : saved.arrays) {
      listed.back()["arrays"].push_back(key);
      entries.push_back({array_name(saved, key), array.dtype, array.shape});
      arrays.push_back(&array);
    }
  }
  if (entries.empty()) return listed;
  SafetensorsWriter writer(shards / file_name(rank), entries, {});
  for (size_t entry = 0; entry < entries.size(); ++entry)
    writer.write_bytes(entry, 0, arrays[entry]->bytes);
  writer.file().replace();
  return listed;
}

std::string manifest_text(const ShardedStateDict& state, const std::string& shards,
                          const std::vector<std::string>& parts) {
  Progress progress = state.progress;
  Json pieces = Json::array();
  for (const std::string& text : parts) {
    const Json part = Json::parse(text);
    pieces.insert(pieces.end(), part.at("pieces").begin(), part.at("pieces").end());
    Progress other = progress_from(part.at("progress").get<Metadata>());
    if (!other.tensors.empty() && other.common_step != progress.common_step)
      progress.common_step.reset();
    progress.tensors.merge(other.tensors);
  }
  const comm::Mesh& mesh = state.mesh;
  const Json content{
      {"sharding_type", name_of(state.type)},
      {"mesh",
       {{"tp", mesh.tp}, {"cp", mesh.cp}, {"dp", mesh.dp}, {"pp", mesh.pp}, {"ep", mesh.ep}}},
      {"shards", shards},
      {"progress", metadata_of(progress)},
      {"pieces", pieces}};
  return Json{{"format", kFormat},
              {"version", 1},
              {"checksum", checksum_of(content.dump())},
              {"content", content}}
             .dump() +
         "\n";
}

std::string make_shards_folder(const fs::path& folder) {
  std::random_device entropy;
  std::string name = fmt::format("{}{:08x}{:08x}", kShardsPrefix, entropy(), entropy());
  std::error_code error;
  fs::create_directories(folder / name, error);
  if (error)
    throw ResourceError(
        fmt::format("cannot create {}: {}", quote((folder / name).string()), error.message()));
  return name;
}

void commit(const fs::path& folder, const std::string& shards, const std::string& manifest) {
  AtomicFile file(folder / kShardedManifest);
  file.write(0, std::as_bytes(std::span(manifest)));
  if (!sync_folder(folder / shards) || !sync_folder(folder))
    throw ResourceError(fmt::format("cannot sync {}", quote(folder.string())));
  file.replace();
}

// Older shards are kept unless the new manifest is safely on disk: a crash may bring back the old.
void remove_older_shards(const fs::path& folder, const std::string& shards) {
  if (!sync_folder(folder)) return;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    std::error_code ignored;
    if (is_shards_name(name) && name != shards) fs::remove_all(entry->path(), ignored);
  }
}

Json read_content(const fs::path& folder) {
  const Json manifest =
      parse_json_object(read_text(folder / kShardedManifest, kLargestManifest), kShardedManifest);
  if (manifest.value("format", Json()) != kFormat)
    throw InputError("it is not an optbench sharded checkpoint");
  if (manifest.value("version", Json()) != 1)
    throw InputError(fmt::format("it has version {}; this optbench reads version 1",
                                 excerpt(manifest.value("version", Json()))));
  if (manifest.at("checksum") != checksum_of(manifest.at("content").dump()) ||
      !is_shards_name(manifest.at("content").at("shards")))
    throw InputError(fmt::format("{} is corrupt: its checksum does not match", kShardedManifest));
  return manifest.at("content");
}

SavedPiece piece_from(const Json& entry) {
  const ElementMap map{entry.at("stride"), entry.at("base"), entry.at("run"), entry.at("first")};
  SavedPiece saved{entry.at("name"),
                   entry.at("shape").get<Shape>(),
                   {map, entry.at("length")},
                   entry.at("keeps_blocks"),
                   entry.at("model_rank")};
  const int64_t total = element_count(saved.shape);
  const bool is_sound = map.run > 0 && map.run <= map.stride && map.stride <= kMaxElements &&
                        map.base >= 0 && map.base <= map.stride - map.run && map.first >= 0 &&
                        saved.piece.length > 0 && saved.piece.length <= total &&
                        map.count_before(total, kMaxElements) >= saved.piece.length;
  if (!is_sound) throw InputError(fmt::format("a piece of {} lies outside it", quote(saved.name)));
  return saved;
}

ShardedStateDict listing_from(const Json& content) {
  ShardedStateDict state;
  if (content.at("sharding_type") == name_of(ShardingType::dp_zero_gather_scatter))
    state.type = ShardingType::dp_zero_gather_scatter;
  const Json& mesh = content.at("mesh");
  state.mesh = {mesh.at("tp"), mesh.at("cp"), mesh.at("dp"), mesh.at("pp"), mesh.at("ep")};
  state.progress = progress_from(content.at("progress").get<Metadata>());
  for (const Json& entry : content.at("pieces")) state.pieces.push_back(piece_from(entry));
  return state;
}

// The piece's arrays in its rank's file, by key.
SavedArrays arrays_of_piece(const SafetensorsReader& file, const Json& entry,
                            const SavedPiece& saved) {
  std::map<std::string, StoredTensor> headers;
  for (const std::string key : entry.at("arrays")) {
    const auto stored = file.tensors().find(array_name(saved, key));
    if (stored != file.tensors().end()) headers[key] = stored->second;
  }
  return {headers,
          [&file, headers](const std::string& key, size_t offset, std::span<std::byte> into) {
            file.read_bytes(headers.at(key), offset, into);
          }};
}

void require_checksum(const Json& entry, const std::string& found, const fs::path& path) {
  if (entry.at("checksum") != found) {
    throw InputError(fmt::format("{} is corrupt: the checksum of {} does not match",
                                 quote(path.string()), quote(entry.at("name").get<std::string>())));
  }
}

// `pieces` must be in the same order as the manifest's `entries`.
void read_arrays(const fs::path& shards, const Json& entries, std::vector<SavedPiece>& pieces) {
  std::unique_ptr<SafetensorsReader> file;
  auto entry = entries.begin();
  for (SavedPiece& saved : pieces) {
    while (entry->at("name") != saved.name || entry->at("model_rank") != saved.model_rank ||
           piece_from(*entry).piece != saved.piece)
      ++entry;
    const fs::path path = shards / file_name(entry->at("rank"));
    if (!file || file->path() != path) file = std::make_unique<SafetensorsReader>(path);
    const SavedArrays stored = arrays_of_piece(*file, *entry, saved);
    for (const auto& [key, header] : stored.headers) {
      saved.arrays[key] = {header.dtype, header.shape, std::vector<std::byte>(header.bytes)};
      stored.read(key, 0, saved.arrays[key].bytes);
    }
    require_checksum(*entry, checksum_of(saved), path);
  }
}

}  // namespace

void write_sharded_checkpoint(comm::Communicator& world, const ShardedStateDict& state,
                              const fs::path& folder) {
  const bool leads = world.rank() == 0;
  std::string shards;
  comm::all_or_none(world, "the start of a checkpoint",
                    [&] { shards = leads ? make_shards_folder(folder) : ""; });
  shards = comm::gather_texts(world, "the name of a checkpoint", shards).front();
  bool is_committed = false;
  try {
    std::string part;
    comm::all_or_none(world, "the writing of a checkpoint", [&] {
      try {
        part = Json{{"pieces", write_pieces(state, folder / shards, world.rank())},
                    {"progress", metadata_of(state.progress)}}
                   .dump();
      } catch (const Json::type_error&) {
        throw InputError(
            fmt::format("cannot save {}: a parameter's name is not UTF-8", quote(folder.string())));
      }
    });
    const std::vector<std::string> parts =
        comm::gather_at_first(world, "the listing of a checkpoint", std::move(part));
    comm::all_or_none(world, "the end of a checkpoint", [&] {
      if (!leads) return;
      commit(folder, shards, manifest_text(state, shards, parts));
      is_committed = true;
      remove_older_shards(folder, shards);
    });
  } catch (const std::exception&) {
    std::error_code ignored;
    if (leads && !is_committed) fs::remove_all(folder / shards, ignored);
    throw;
  }
}

ShardedStateDict read_sharded_checkpoint(comm::Communicator& world, const fs::path& folder,
                                         const std::function<void(ShardedStateDict&)>& choose) {
  ShardedStateDict state;
  std::vector<std::string> names;
  std::string shards;
  comm::all_or_none(world, "the reading of a checkpoint", [&] {
    try {
      const Json content = read_content(folder);
      state = listing_from(content);
      shards = content.at("shards");
      for (const auto& entry : state.progress.tensors) names.push_back(entry.first);
      choose(state);
      read_arrays(folder / shards, content.at("pieces"), state.pieces);
    } catch (const Json::exception& error) {
      throw InputError(cause_of(error));
    }
  });
  // A stale network file system could show ranks different saves.
  if (comm::first_to_differ(world, "the name of a checkpoint", shards))
    throw InputError("the ranks see different saves in it");
  std::vector<uint32_t> is_kept;
  is_kept.reserve(names.size());
  for (const std::string& name : names)
    is_kept.push_back(state.progress.tensors.contains(name) ? 1 : 0);
  world.host().all_reduce("the check of saved names", is_kept.data(), is_kept.size(),
                          comm::Reduction::max_uint32);
  for (size_t index = 0; index < names.size(); ++index) {
    if (is_kept[index] == 0)
      throw InputError(fmt::format("no rank has its parameter {}", quote(names[index])));
  }
  return state;
}

bool is_sharded_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  const fs::directory_iterator entries(folder, ignored);
  return fs::exists(folder / kShardedManifest, ignored) &&
         std::any_of(begin(entries), end(entries), [](const fs::directory_entry& entry) {
           return is_shards_name(entry.path().filename().string());
         });
}

ShardedListing list_sharded_checkpoint(const fs::path& folder) {
  const Json content = read_content(folder);
  const ShardedStateDict state = listing_from(content);
  ShardedListing listing{state.mesh, state.progress, {}, {}};
  std::unique_ptr<SafetensorsReader> file;
  for (size_t index = 0; index < state.pieces.size(); ++index) {
    const Json& entry = content.at("pieces").at(index);
    const fs::path path =
        folder / content.at("shards").get<std::string>() / file_name(entry.at("rank"));
    if (std::error_code ignored; !fs::exists(path, ignored)) {
      listing.absent.insert(path);
      continue;
    }
    if (!file || file->path() != path) file = std::make_unique<SafetensorsReader>(path);
    const SavedArrays stored = arrays_of_piece(*file, entry, state.pieces[index]);
    Hasher hash;
    for (const auto& array : stored.headers)
      stored.for_each_piece(array.first,
                            [&](size_t, std::span<const std::byte> bytes) { hash.add(bytes); });
    require_checksum(entry, hash.hex(), path);
    listing.pieces.push_back({state.pieces[index], path, stored.headers});
  }
  return listing;
}

}  // namespace optbench::optim
