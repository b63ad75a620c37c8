// Includes every supported header, joins a job of one rank, and prints what the process has loaded.

#include <tiercel/comm/cores.h>
#include <tiercel/comm/job.h>
#include <tiercel/core/activity.h>
#include <tiercel/core/error.h>
#include <tiercel/data/token_file.h>
#include <tiercel/engine/evaluation.h>
#include <tiercel/engine/generation.h>
#include <tiercel/engine/train.h>

#include <fstream>
#include <iostream>

int main() {
  const auto job = tiercel::join_job();
  const tiercel::OwnCores cores(*job, 1);
  tiercel::note_progress();
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
}
