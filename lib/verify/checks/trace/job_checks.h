// The parts of the checks that read a recorded job's files directly, and not only its steps. Each
// is defined in the file of its name, and puts what it finds into the job's faults.
#pragma once

#include "lib/verify/verifier.h"

namespace optbench::verify {

// `step` outside the sample: the sums over each tensor's worst blocks are within their bounds.
MakeCheck add_block_check;

// `gradient`: the optimizer's gradient is one multiple of the sum of all backward passes on all
// ranks, and that multiple is right.
MakeCheck add_gradient_check;

// `model`: the weights that each rank computes with are the cast of those that the optimizer keeps.
MakeCheck add_model_check;

// `settings` in a recorded job: the step has what the trainer's configuration asks for.
MakeCheck add_asked_settings_check;

// `grad_norm` in a trace: each rank's norm is the logical gradient's, the gradient is clipped by
// it, and one that is not finite is skipped.
MakeCheck add_trace_norm_check;

// `resume` in a trace: unless it was edited, each iteration starts where the last one ended, with
// the next count, and with each parameter the cast of its master.
MakeCheck add_continuity_check;

// `replicas` in a trace: the shards tile each tensor and step alike, ranks that hold one shard hold
// the same gradient and state, and all ranks skip alike. Where a file does not list its replicas,
// they are the ranks with that name and offset.
MakeCheck add_trace_replicas_check;

// `finite`: a weight or moment that was finite stays so, in the steps and in the saved states.
MakeCheck add_divergence_check;

// `movement` in a recorded job: its gradients are not all zero, no finite step is skipped, and each
// tensor that gets a gradient changes.
MakeCheck add_stall_check;

// `movement` in a recorded job: 16-bit weights with no master lose at most half of the update.
MakeCheck add_lost_update_check;

// Leaves a job with no verdict if the rule of some tensor is not known.
MakeCheck add_unknown_rule_check;

// `resume` over restarts and loads: the weights, moments, counts and settings come back as they
// were saved, and the lr goes on from where it was.
void judge_restarts(const subject::Trace& trace, ThreadPool& pool, JobFaults& faults,
                    Findings& findings);

// Judges what a job's log says of all its steps: its skips, loss scale and lr, and how it ended.
void judge_log(const subject::Trace& trace, JobFaults& faults, Findings& findings);

}  // namespace optbench::verify
