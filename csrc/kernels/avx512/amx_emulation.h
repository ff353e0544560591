// AMX's instructions in plain C++, after Intel's manual. What would fault on a processor traps.
// Only test builds include this.
#pragma once

namespace forerun {
namespace {

struct AmxState {
  AmxShapes shapes{.palette = 0};
  uint8_t registers[8][kAmxRows][kCacheLine] = {};
};

thread_local AmxState amx_state;

inline void amx_require(bool holds) {
  if (!holds) __builtin_trap();
}

// The lines of a register that is in use.
inline int amx_lines(int index) {
  amx_require(amx_state.shapes.palette == 1 && amx_state.shapes.lines[index] > 0);
  return amx_state.shapes.lines[index];
}

inline void amx_configure(const AmxShapes& shapes) {
  for (int i = 0; i < 16; ++i) {
    amx_require(shapes.lines[i] <= (i < 8 ? kAmxRows : 0) && shapes.line_bytes[i] <= kCacheLine);
    amx_require((shapes.lines[i] == 0) == (shapes.line_bytes[i] == 0) &&
                shapes.line_bytes[i] % 4 == 0);
  }
  amx_state = {shapes};
}

inline void amx_release() { amx_state = {}; }

template <int kTo>
void amx_zero() {
  std::memset(amx_state.registers[kTo], 0, amx_lines(kTo) * kCacheLine);
}

template <int kTo>
void amx_load(const void* from, size_t stride) {
  for (int line = 0; line < amx_lines(kTo); ++line) {
    std::memcpy(amx_state.registers[kTo][line], static_cast<const uint8_t*>(from) + line * stride,
                amx_state.shapes.line_bytes[kTo]);
  }
}

template <int kFrom>
void amx_store(void* to, size_t stride) {
  for (int line = 0; line < amx_lines(kFrom); ++line) {
    std::memcpy(static_cast<uint8_t*>(to) + line * stride, amx_state.registers[kFrom][line],
                amx_state.shapes.line_bytes[kFrom]);
  }
}

// Line k of the weights has four bytes of inputs for each output, as word k of a row has.
template <AmxProduct kProduct, int kSums, int kX, int kWeights>
void amx_add() {
  const uint16_t* bytes = amx_state.shapes.line_bytes;
  const int rows = amx_lines(kSums), words = amx_lines(kWeights);
  amx_require(amx_lines(kX) == rows && bytes[kX] == 4 * words && bytes[kWeights] == bytes[kSums]);
  auto& registers = amx_state.registers;
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < bytes[kSums]; at += 4) {
      uint8_t* sum = registers[kSums][row] + at;
      int32_t whole = 0;
      float halves[2] = {};
      for (int word = 0; word < words; ++word) {
        const uint8_t* x = registers[kX][row] + 4 * word;
        const uint8_t* weight = registers[kWeights][word] + at;
        if constexpr (kProduct == AmxProduct::bfloats) {
          for (int i = 0; i < 2; ++i) {
            halves[i] += from_bfloat(load<uint16_t>(x + 2 * i)) *
                         from_bfloat(load<uint16_t>(weight + 2 * i));
          }
        } else {
          for (int i = 0; i < 4; ++i) {
            whole += int8_t(x[i]) *
                     (kProduct == AmxProduct::signed_by_signed ? int8_t(weight[i]) : weight[i]);
          }
        }
      }
      if constexpr (kProduct == AmxProduct::bfloats) {
        store(sum, load<float>(sum) + (halves[0] + halves[1]));
      } else {
        store(sum, load<int32_t>(sum) + whole);
      }
    }
  }
}

}  // namespace
}  // namespace forerun
