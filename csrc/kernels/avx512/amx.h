// Intel's AMX as a tile's `Unit`. Its eight registers each hold a matrix of up to 16 lines.
#pragma once

#include "kernels/generic/records.h"

namespace forerun {
namespace {

constexpr int kAmxRows = 16;

// What `ldtilecfg` reads.
struct alignas(kCacheLine) AmxShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t line_bytes[16] = {};
  uint8_t lines[16] = {};
};

// The types of the activations and of the weights.
enum class AmxProduct { bfloats, signed_by_signed, signed_by_unsigned };

}  // namespace
}  // namespace forerun

#if defined(FORERUN_EMULATING)
#include "kernels/avx512/amx_emulation.h"
#endif

namespace forerun {
namespace {

// In assembly, since GCC's intrinsics do not tell it that they touch memory.
#if !defined(FORERUN_EMULATING)
FORERUN_INLINE void amx_configure(const AmxShapes& shapes) {
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

FORERUN_INLINE void amx_release() { __asm__ volatile("tilerelease"); }

template <int kTo>
FORERUN_INLINE void amx_zero() {
  __asm__ volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
FORERUN_INLINE void amx_load(const void* from, size_t stride) {
  __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTo), "r"(from), "r"(stride) : "memory");
}

template <int kFrom>
FORERUN_INLINE void amx_store(void* to, size_t stride) {
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)"
                   :
                   : "i"(kFrom), "r"(to), "r"(stride)
                   : "memory");
}

#define FORERUN_AMX_ADD(name) \
  __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kX), "i"(kWeights))

template <AmxProduct kProduct, int kSums, int kX, int kWeights>
FORERUN_INLINE void amx_add() {
  if constexpr (kProduct == AmxProduct::bfloats) FORERUN_AMX_ADD("tdpbf16ps");
  if constexpr (kProduct == AmxProduct::signed_by_signed) FORERUN_AMX_ADD("tdpbssd");
  if constexpr (kProduct == AmxProduct::signed_by_unsigned) FORERUN_AMX_ADD("tdpbsud");
}
#endif

// Multiplies several steps of two panels at a time, since a single one would spend most of its time
// waiting for its loads and stores. Integer sums are stored after each step, to be scaled. Those of
// bf16 stay in the registers to the end.
template <class Dot>
class AmxUnit {
 public:
  static constexpr int kSteps = 4;
  using Sums = typename Dot::Sum[kAmxRows][2];

  FORERUN_INLINE explicit AmxUnit(int rows) : rows_(rows) {
    AmxShapes shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.lines[i] = static_cast<uint8_t>(i < kWeights ? rows : Dot::kParts);
      shapes.line_bytes[i] = i >= kX && i < kWeights ? sizeof(Record<Dot>::values) : kCacheLine;
    }
    amx_configure(shapes);  // which also zeroes the registers
  }
  FORERUN_INLINE ~AmxUnit() { amx_release(); }

  FORERUN_INLINE void multiply(const Record<Dot>* rows, int steps) {
    for (int step = 0; step < steps; step += 2) {
      add_step<0>(rows, step);
      if (step + 1 < steps) add_step<1>(rows, step + 1);
      store_step<0>(step);
      if (step + 1 < steps) store_step<1>(step + 1);
    }
    taken_ = 0;
  }

  FORERUN_INLINE bool is_spent() const { return taken_ == kSteps; }
  FORERUN_INLINE const Sums& take_sums() { return sums_[taken_++]; }
  FORERUN_INLINE void store_totals(Sums& totals) const { store_pair<0>(totals); }

  Ints weights[kSteps][Dot::kParts][2];

 private:
  // The registers: two pairs of sums and two of activations, used in turn, and a pair of weights.
  static constexpr int kX = 4, kWeights = 6;
  static constexpr bool kIsInteger = kRoundsInputs<Dot>;

  static constexpr AmxProduct product() {
    if constexpr (kIsInteger) {
      return Dot::kShift ? AmxProduct::signed_by_signed : AmxProduct::signed_by_unsigned;
    }
    return AmxProduct::bfloats;
  }

  template <int kTurn>
  FORERUN_INLINE void add_step(const Record<Dot>* rows, int step) const {
    constexpr int kSums = kIsInteger ? 2 * kTurn : 0;
    if constexpr (kIsInteger) amx_zero<kSums>(), amx_zero<kSums + 1>();
    amx_load<kX + kTurn>(rows[step * rows_].values, sizeof(Record<Dot>));
    amx_load<kWeights>(&weights[step][0][0], sizeof(weights[0][0]));
    amx_load<kWeights + 1>(&weights[step][0][1], sizeof(weights[0][0]));
    amx_add<product(), kSums, kX + kTurn, kWeights>();
    amx_add<product(), kSums + 1, kX + kTurn, kWeights + 1>();
  }

  template <int kTurn>
  FORERUN_INLINE void store_step(int step) {
    if constexpr (kIsInteger) store_pair<2 * kTurn>(sums_[step]);
  }

  template <int kFirst>
  static FORERUN_INLINE void store_pair(Sums& to) {
    amx_store<kFirst>(&to[0][0], sizeof(to[0]));
    amx_store<kFirst + 1>(&to[0][1], sizeof(to[0]));
  }

  Sums sums_[kSteps];
  int rows_;
  int taken_ = kSteps;
};

}  // namespace
}  // namespace forerun
