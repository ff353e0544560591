// Estimates of a block of a matrix's outputs, from one bit of each weight.
#pragma once

#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

constexpr int kSketchWords = kSketchBlock / 32;  // of one input's signs in a block

// Adds three bits in each position. `sum` keeps the low bit, and the carry is returned.
FORERUN_INLINE Words add_bits(Words& sum, Words a, Words b) {
  const Words either = a ^ b;
  const Words carry = (a & b) | (either & sum);
  sum ^= either;
  return carry;
}

// The counts lie in bit planes: planes[p] holds bit p of each output's count.
FORERUN_INLINE void count_agreements(const SketchTask& task, uint32_t (*planes)[kSketchWords]) {
  for (int index = 0; index < task.group_count; ++index) {
    const SignGroup& group = task.groups[index];
    const SignGroup& next = task.groups[smaller(index + 1, task.group_count - 1)];
    for (int word = 0; word < kSketchWords; word += kLanes) {
      Words bits[kSignGroup];
      FORERUN_UNROLL
      for (int i = 0; i < kSignGroup; ++i) {
        bits[i] = load<Words>(task.signs + group.inputs[i] * kSketchWords + word) ^ group.flips[i];
        // Into the first level: on an EPYC, scattered runs then take a third less time.
        const uint32_t* later = task.signs + next.inputs[i] * kSketchWords + word;
        if (word % kLineFloats == 0) __builtin_prefetch(later, 0, 3);
      }
      Words low[3];
      FORERUN_UNROLL
      for (int p = 0; p < 3; ++p) low[p] = load<Words>(planes[group.shift + p] + word);
      Words fours[2];
      FORERUN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Words* own = bits + 4 * half;
        const Words first_twos = add_bits(low[0], own[0], own[1]);
        fours[half] = add_bits(low[1], first_twos, add_bits(low[0], own[2], own[3]));
      }
      Words carry = add_bits(low[2], fours[0], fours[1]);
      FORERUN_UNROLL
      for (int p = 0; p < 3; ++p) store(planes[group.shift + p] + word, low[p]);
      for (int p = group.shift + 3; p < group.planes; ++p) {
        const Words held = load<Words>(planes[p] + word);
        store(planes[p] + word, held ^ carry);
        carry &= held;
      }
    }
  }
}

void estimate(const SketchTask& task) {
  alignas(kCacheLine) uint32_t planes[kMostCountPlanes][kSketchWords] = {};
  // They are read with a stride that the hardware does not follow.
  for (int output = 0; output < kSketchBlock; output += kLineFloats) {
    __builtin_prefetch(task.scales + output, 0, 3);
  }
  count_agreements(task, planes);
  const int used_planes = task.groups[task.group_count - 1].planes;
  for (int word = 0; word < kSketchWords; word += kLanes) {
    // Byte b of counts[half][bit] gets a byte of the count for bit 8 * b + bit of the words.
    Words counts[2][8] = {};
    FORERUN_UNROLL
    for (int p = 0; p < kMostCountPlanes; ++p) {
      if (p >= used_planes) break;
      const Words plane = load<Words>(planes[p] + word);
      FORERUN_UNROLL
      for (int bit = 0; bit < 8; ++bit) counts[p / 8][bit] |= (plane >> bit & 0x01010101u) << p % 8;
    }
    for (int bit = 0; bit < 32; ++bit) {
      const int output = bit * kSketchWords + word;
      const int shift = bit / 8 * 8;
      const Words low = counts[0][bit % 8] >> shift & 255u;
      const Words high = counts[1][bit % 8] >> shift & 255u;
      const Floats agreement = to_floats(Ints(low | high << 8)) - task.half_count;
      store(task.out + output, agreement * task.unit * load<Floats>(task.scales + output));
    }
  }
  const int8_t* coordinates = task.coordinates;
  for (int output = 0; output < kSketchBlock;
       output += kPanel, coordinates += kPanel * kSketchAxes) {
    FORERUN_UNROLL
    for (int line = 0; line < kPanel * kSketchAxes; line += kCacheLine) {
      __builtin_prefetch(coordinates + kPrefetchBytes + line, 0, 3);
    }
    FORERUN_UNROLL
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Floats sum = load<Floats>(task.out + output + lane) + task.offset;
      FORERUN_UNROLL
      for (int axis = 0; axis < kSketchAxes; ++axis) {
        const Floats own = to_floats(load_bytes(coordinates + axis * kPanel + lane));
        sum = multiply_add(own, splat(task.along[axis]), sum);
      }
      store(task.out + output + lane, sum);
    }
  }
}

}  // namespace
}  // namespace forerun
