// Large CPU buffers, kept after their release for a later call.
//
// malloc gives large blocks back to the system, and first touching new ones costs a training step
// up to a fifth of its time. So scratch and saved values come from here. Results do not, because a
// caller may resize their storage, which only torch's allocator allows.
#pragma once

#include "core/host.h"

namespace fused_gru::python::pool {

// The most that is kept. docs/api.md states it.
constexpr int64_t kMaxIdleBytes = int64_t{256} << 20;

// A buffer of at least this size, and at most twice it. Its owner may release it on any thread.
host::Buffer take(int64_t bytes);

// Frees the buffers that nothing owns, and returns their size in bytes.
int64_t clear();

}  // namespace fused_gru::python::pool
