// What the core borrows from the program that hosts it: memory, threads and streams. Each host
// defines these functions. None of them needs Python's GIL.
#pragma once

#include <memory>

#include "core/tensor.h"

namespace fused_gru::host {

// Uninitialised memory, aligned to 64 bytes, that lives as long as this object.
struct Buffer {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

// Throws when memory runs out. CUDA memory belongs to the current stream. Memory that `lasts`
// beyond the call takes no more than it needs.
Buffer allocate(int64_t bytes, Device device, bool lasts = false);

// The same for the CPU, from the C++ heap, for a host that has nothing better.
inline Buffer allocate_on_heap(int64_t bytes) {
  void* block = ::operator new(bytes + 63);
  void* aligned = static_cast<char*>(block) + (-reinterpret_cast<uintptr_t>(block) & 63);
  return {aligned, {block, [](void* owned) { ::operator delete(owned); }}};
}

void* current_stream(Device device);

int thread_count();

// Runs body(begin, end, context) on ranges that cover [0, count): on any number of threads, perhaps
// one. The body must not throw.
void parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context);

}  // namespace fused_gru::host
