// Runs CUDA kernels on the host, with one fiber for each thread.
//
// Each thread runs until it must wait for others, each warp until all its lanes wait for the block,
// and each block until it waits for another. So threads drift as far apart as the kernel's
// barriers allow, and the schedule decides who is ahead.
#pragma once

#include <cstdint>
#include <functional>

#include "runtime.h"

namespace fused_gru::cuda::executor {

struct Index {
  unsigned x, y, z;
};

// What the running thread sees.
struct View {
  Index thread, block, threads, blocks;
  char* shared;
};
extern View view;

enum class Schedule { forward, reverse, random };

struct Machine {
  Limits limits;
  int resident_blocks;  // a cooperative launch with more is refused
  Schedule schedule;
  uint32_t seed;
};
extern Machine machine;

// Throws std::runtime_error for a launch that the machine could not take, for threads that wait at
// different places, and for deadlock. False if a cooperative launch is refused.
bool run(const Launch& shape, const std::function<void()>& kernel);

// The rest is for kernels. `site` tells one call from another.
void sync_block(int site);
// A barrier for all blocks that run together: those of a cooperative launch, or else of a cluster.
void arrive(bool cooperative);
void wait_for_arrivals();
// For a thread that waits for another block.
void let_others_run();
// The same place in the shared memory of another block of the cluster.
char* in_block(int block, void* own);
// Once all lanes are here, runs operation(their payloads) once.
void sync_warp(void (*operation)(void* const* payloads), void* payload, int site);
// A copy happens only when this thread waits for its group.
void start_copy(void* target, const void* source, int bytes);
void group_copies();
void wait_copies(int groups_left);
[[noreturn]] void fail(const char* problem);

}  // namespace fused_gru::cuda::executor
