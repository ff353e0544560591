// Which of the kernel tables this processor can run.
#include "kernels/choice.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels, avx_vnni_kernels, emulated_avx_vnni_kernels;
extern const Kernels avx512_kernels, avx512_vnni_kernels, emulated_avx512_kernels;
extern const Kernels amx_kernels, emulated_amx_kernels;
extern const Kernels neon_kernels, i8mm_kernels;

namespace {

#if defined(__x86_64__)
// Not every compiler's __builtin_cpu_supports knows F16C and AVX-VNNI.
bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}

bool has_avx512_vnni() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

// Linux lets a process use AMX's registers only once it has asked.
bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kBf16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#elif defined(__aarch64__)
bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (has_avx512_vnni() && __builtin_cpu_supports("avx512bf16")) {
    if (may_use_amx()) found.push_back(&amx_kernels);
    found.push_back(&avx512_kernels);
  }
  if (has_avx512_vnni()) found.push_back(&avx512_vnni_kernels);
  if (has_avx_vnni()) found.push_back(&avx_vnni_kernels);
  if (has_avx2()) found.push_back(&avx2_kernels);
#elif defined(__aarch64__)
#if defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  if (has_dot_products() && getauxval(AT_HWCAP2) & kI8mm) found.push_back(&i8mm_kernels);
#endif
  if (has_dot_products()) found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
#if defined(FORERUN_EMULATED_SETS)
  found.push_back(&emulated_avx512_kernels);
  found.push_back(&emulated_amx_kernels);
#if defined(__x86_64__)
  if (has_avx2()) found.push_back(&emulated_avx_vnni_kernels);
#endif
#endif
  return found;
}

}  // namespace forerun
