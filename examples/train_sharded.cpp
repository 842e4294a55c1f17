// Fits a line with sharded state, each rank on data of its own: on four threads, or under mpirun.
#include <cmath>
#include <cstdio>
#include <random>

#include "lib/backend/cpu_backend.h"
#include "lib/comm/mpi.h"
#include "lib/comm/threads.h"
#include "lib/optim/distributed/optimizer.h"

namespace {

using namespace optbench;

constexpr int64_t kWeights = 200;
constexpr int kExamples = 16;

// Adds the gradient of the mean squared error, where the truth is w[i] = sin(i). Gives the error.
double add_gradient(const float* weights, float* gradient, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> x(kWeights);
  double loss = 0;
  for (int example = 0; example < kExamples; ++example) {
    float error = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      x[i] = normal(random);
      error += (weights[i] - std::sin(static_cast<float>(i))) * x[i];
    }
    for (size_t i = 0; i < x.size(); ++i) gradient[i] += 2 * error * x[i] / kExamples;
    loss += error * error / kExamples;
  }
  return loss;
}

void train(const comm::Group& world) {
  optim::DistributedOptimizer optimizer(backend::make_cpu_backend({1, ""}),
                                        comm::make_process_groups(world, {.dp = world->size()}),
                                        {{.name = "weight", .shape = {kWeights}}},
                                        {{{.lr = 0.02, .weight_decay = 0}}}, {}, {.sharded = true});
  const optim::Parameter& weight = optimizer.parameter(0);
  std::mt19937 random(static_cast<unsigned>(world->rank()));
  const optim::Closure backward = [&](double /*loss_scale*/) {
    optimizer.zero_grad();
    return add_gradient(static_cast<float*>(weight.data), static_cast<float*>(weight.grad), random);
  };
  const double first = optimizer.step(backward).loss.value();
  double last = first;
  for (int step = 1; step < 300; ++step) last = optimizer.step(backward).loss.value();
  std::printf("rank %d owns %ld weights; its loss went from %.3g to %.3g\n", world->rank(),
              optimizer.owned(0).length, first, last);
  if (!(last < first / 100)) throw std::runtime_error("it did not learn");
}

}  // namespace

int main() {
  std::unique_ptr<comm::MpiJob> job;
  int status = 0;
  try {
    if (comm::detect_launch()) job = comm::start_mpi();
    job ? train(job->world()) : comm::run_on_threads(4, &train);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", job ? job->world()->abort(error.what()).c_str() : error.what());
    status = 1;
  }
  if (job) job->finish(status);
  return status;
}
