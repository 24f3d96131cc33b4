// What the core borrows from a C program: the heap, and the calling thread.
#include "core/host.h"

namespace fused_gru {

host::Buffer host::allocate(int64_t bytes, Device, bool) { return allocate_on_heap(bytes); }

void* host::current_stream(Device) { return nullptr; }

int host::thread_count() { return 1; }

void host::parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  body(0, count, context);
}

}  // namespace fused_gru
