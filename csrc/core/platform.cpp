#include "core/platform.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fused_gru::platform {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlush = 0x8040;  // results and operands
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
constexpr uint64_t kFlush = 1 << 24;
uint64_t float_mode() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
constexpr uint64_t kFlush = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

}  // namespace

int64_t l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 1 << 20;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = kHugePage;
  if (!data || bytes < static_cast<int64_t>(kPage)) return;
  const auto first = (reinterpret_cast<uintptr_t>(data) + kPage - 1) & -kPage;
  const auto last = (reinterpret_cast<uintptr_t>(data) + bytes) & -kPage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void expect_allocations_of([[maybe_unused]] int64_t bytes) {
#ifdef __GLIBC__
  // The block is never touched, so it takes no memory.
  void* volatile block = std::malloc(std::min<int64_t>(bytes, 31 << 20));
  std::free(block);
#endif
}

bool has_int8_dot() {
#if defined(__x86_64__)
  // Asking takes a virtual machine microseconds.
  static const bool found = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
  }();
  return found;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

void pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

FlushDenormals::FlushDenormals() : before_(float_mode()) { set_float_mode(before_ | kFlush); }

FlushDenormals::~FlushDenormals() { set_float_mode(before_); }

}  // namespace fused_gru::platform
