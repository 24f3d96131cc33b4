#include "core/platform.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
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

// The number that a file starts with, or zero.
[[maybe_unused]] int64_t number_in(const char* path) {
  long long number = 0;
  if (std::FILE* file = std::fopen(path, "r")) {
    if (std::fscanf(file, "%lld", &number) != 1) number = 0;
    std::fclose(file);
  }
  return number;
}

// The size of the L2 cache, divided among the cores that share it. Zero if the system does not
// tell.
#if defined(_WIN32)
int64_t ask_l2_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  using Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  std::vector<Entry> entries(bytes / sizeof(Entry));
  if (!GetLogicalProcessorInformation(entries.data(), &bytes)) return 0;
  const auto cache = std::ranges::find_if(entries, [](const Entry& entry) {
    return entry.Relationship == RelationCache && entry.Cache.Level == 2;
  });
  if (cache == entries.end()) return 0;
  const int64_t cores = std::ranges::count_if(entries, [&](const Entry& entry) {
    return entry.Relationship == RelationProcessorCore &&
           (entry.ProcessorMask & cache->ProcessorMask);
  });
  return cache->Cache.Size / std::max<int64_t>(cores, 1);
}
#elif defined(__APPLE__)
int64_t ask_l2_bytes() {
  const auto number = [](const char* name) {
    int64_t value = 0;  // a narrower answer fills its low bytes
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  // Level 0 is that of the fastest cores.
  const int64_t cores = number("hw.perflevel0.cpusperl2");
  return cores > 0 ? number("hw.perflevel0.l2cachesize") / cores : number("hw.l2cachesize");
}
#else
int64_t ask_l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  // glibc knows it only on x86. Linux lists the two L1 caches first.
  return number_in("/sys/devices/system/cpu/cpu0/cache/index2/size") << 10;
}
#endif

// Not every compiler's runtime has __builtin_cpu_supports, or knows all of these.
Features ask_features() {
  Features found{};
#if defined(__x86_64__)
  struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    explicit Leaf(int leaf, int part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
  };
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Leaf basic(1), extended(7), newest(7, 1);
  if (!has(basic.c, bit_OSXSAVE)) return found;
  unsigned saved;  // the registers that the system keeps for each thread
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  found.avx2 = has(saved, kYmm) && has(basic.c, bit_FMA | bit_F16C) && has(extended.b, bit_AVX2);
  found.avx512 = found.avx2 && has(saved, kZmm) &&
                 has(extended.b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ);
  found.int8_dot = found.avx2 && has(newest.a, bit_AVXVNNI);
  found.avx512_int8_dot = found.avx512 && has(extended.c, bit_AVX512VNNI);
  found.avx512_bfloat16 = found.avx512 && has(newest.a, bit_AVX512BF16);
  found.amd = Leaf(0).b == signature_AMD_ebx;
#elif defined(__aarch64__) && defined(__linux__)
  found.int8_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  found.int8_dot = true;
#endif
  return found;
}

}  // namespace

int64_t memory_bytes() {
#if defined(_WIN32)
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
#else
  const int64_t physical = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  const int64_t limit = number_in("/sys/fs/cgroup/memory.max");
  return limit > 0 ? std::min(limit, physical) : physical;
#endif
}

int64_t l2_bytes() {
  static const int64_t bytes = ask_l2_bytes();
  return bytes > 0 ? bytes : 1 << 20;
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

const Features& features() {
  static const Features found = ask_features();  // which takes a virtual machine microseconds
  return found;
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
