// Adafactor and LAMB need means over whole tensors, and a file may hold a sample or a shard. The
// recorder saves each rank's sums, and this adds them up.
#pragma once

#include <map>

#include "lib/step/trace/trace_file.h"

namespace optbench::subject {

class RecordedMeans {
 public:
  // Takes the ranks' files of one step, each once.
  void add(const TraceFile& file);

  // The file's tensors, each with what is known of its `means` and `gradient_norm`.
  std::vector<TensorRecord> completed(const TraceFile& file) const;

  // Sums over some of a logical tensor's elements. Each is named as its mean is in TensorMeans.
  struct Sums {
    void add(const TraceFile& file, size_t index);
    reference::TensorMeans means() const;

    Shape shape;
    std::vector<Shape> origins;  // of the shards that were added
    int64_t elements = 0;
    double gradient = 0;  // of its squares, as the optimizer was given it
    ShardSums scalars;
    bool has_scalars = true;
    bool has_factors = true;
    double slack = 0;
    // For each logical row or column: the sum, and how many elements that covers.
    std::vector<std::pair<double, double>> rows;
    std::vector<std::pair<double, double>> columns;
    std::vector<std::pair<double, double>> old_rows;
    // Of the moments after the step, for each matrix. They show what a shard of rows got wrong by
    // taking the mean of the columns for that of the rows.
    std::vector<std::pair<double, double>> new_rows;
    std::vector<std::pair<double, double>> new_columns;
    bool cuts_rows = false;
  };

 private:
  std::map<std::string, Sums> sharded_;
};

}  // namespace optbench::subject
