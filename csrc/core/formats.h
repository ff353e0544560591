// The weight formats, as data. core/matrix.h says how their parts lie in memory.
//
// An integer format gives each weight an unsigned code, and each run of 16 or 32 a scale:
//
//   weight = scale * (code - zero) + offset
//
// Those from q4_1 on hold the values of the GGML block type of the same name, in as many bits but
// for a few in the scales. Q4_0 and Q8_0 are int4 and int8.
#pragma once

#include <cstdint>

namespace forerun {

// clang-format off
enum class Format {
  f32, f16, bf16, fp8,
  int8, int4, int4_k,
  q4_1, q5_0, q5_1, q2_0, q1_0, tq2_0, tq1_0,
  iq4_nl, mxfp4, nvfp4,
  q2_k, q3_k, q4_k, q5_k, q6_k, iq4_xs,
  iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_s, iq1_m,
};
// clang-format on
constexpr int kFormats = static_cast<int>(Format::iq1_m) + 1;

constexpr int kStep = 32;          // inputs that are unpacked together
constexpr int kQuads = kStep / 4;  // a quad is four inputs of an output, with a byte for each code
constexpr int kSuperblock = 256;   // inputs
constexpr int kSuperblockSteps = kSuperblock / kStep;

// What a group's header holds for each output.
enum class Scaling {
  none,
  chosen,       // a scale in f16 or f32, and perhaps an offset in f32, as the layout says
  half,         // an f16 scale, and with `offsets` an f16 offset
  power,        // a byte: 2^(byte - 128)
  minifloat,    // a byte: half of an unsigned E4M3
  multipliers,  // an f16 scale, which each run multiplies by an int8. With `offsets`, a second
                // f16 times a second byte is subtracted. At 2 bits, the two bytes are nibbles.
  grid,         // an f16 scale, and the fields of `Grid`
};

// A format whose codes come several at a time from a table, its grid. A step's lines hold the low
// bytes of its indices, and then a sign for each weight unless the values are ternary. The rest
// of a step lies in the header, as one number. From its lowest bit, that has the indices' high
// bits, the signs of ternary values' shifts, and a factor n for each run, which multiplies the
// scale by unit * (2n + 1).
struct Grid {
  int entries = 0;
  int values = 0;       // in an entry: 4 or 8
  int high_bits = 0;    // of an index
  int shift_signs = 0;  // in a step
  int factor_bits = 0;
  float unit = 0;
  int8_t levels[8] = {};  // what an entry's values may be, rising

  int indices = 0;      // in a step
  int signs_start = 0;  // in a step's number
  int factors_start = 0;
  int nibbles = 0;  // of that number
};

struct Coding {
  int bits;  // of a weight in the lines, and so the lines of a step
  Scaling scaling = Scaling::none;
  int group = 0;  // inputs that share a header; 0 if the layout chooses
  int run = kStep;
  int zero = 0;
  bool offsets = false;
  int largest = (1 << (bits < 8 ? bits : 8)) - 1;  // code
  bool has_table = false;  // the lines then hold indices into it, and its entries are code - zero
  int8_t table[16] = {};
  Grid grid = {};
};

// TQ1_0 has five ternary codes in a byte. A step's line holds its first five quads, and the header
// has these lines more, for the other three quads of each step.
constexpr int kTritsInByte = 5;
constexpr int kSpareTritLines = 5;

static constexpr Coding with_table(Coding coding, const int8_t (&table)[16]) {
  coding.largest = 0;
  coding.has_table = true;
  for (int i = 0; i < 16; ++i) {
    coding.table[i] = table[i];
    if (table[i] + coding.zero > coding.largest) coding.largest = table[i] + coding.zero;
  }
  return coding;
}

// A value's level and sign, which is the fourth bit, index the table. Ternary values are shifted
// by an eighth, so they count in eighths.
static constexpr Coding with_grid(int run, Grid grid) {
  int8_t table[16] = {};
  for (int i = 0; i < 8; ++i) {
    table[i] = grid.shift_signs ? 8 * grid.levels[i] + 1 : grid.levels[i];
    table[i + 8] = grid.shift_signs ? 8 * grid.levels[i] - 1 : -grid.levels[i];
  }
  grid.indices = kStep / grid.values;
  grid.signs_start = grid.indices * grid.high_bits;
  grid.factors_start = grid.signs_start + grid.shift_signs;
  grid.nibbles = (grid.factors_start + kStep / run * grid.factor_bits + 3) / 4;
  const int lines = grid.indices / 4 + (grid.shift_signs ? 0 : 1);
  Coding coding = with_table({lines, Scaling::grid, kSuperblock, run, 128}, table);
  coding.grid = grid;
  return coding;
}

static constexpr Coding describe(Format format) {
  using enum Scaling;
  constexpr int8_t kNonlinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
  constexpr int8_t kDoubledE2m1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  constexpr int8_t kSigns[16] = {-1, 1};
  // clang-format off
  switch (format) {
    case Format::f32:     return {32};
    case Format::f16:
    case Format::bf16:    return {16};
    case Format::fp8:     return {8, chosen};
    //                           bits, scaling, group, run, zero, offsets
    case Format::int8:    return {8, chosen, 0, 32, 128};
    case Format::int4:    return {4, chosen, 0, 32, 8};
    case Format::int4_k:  return {4, multipliers, 256, 32, 8};
    case Format::q4_1:    return {4, half, 32, 32, 0, true};
    case Format::q5_0:    return {5, half, 32, 32, 16};
    case Format::q5_1:    return {5, half, 32, 32, 0, true};
    case Format::q2_0:    return {2, half, 64, 32, 1};
    case Format::tq2_0:   return {2, half, 256, 32, 1};
    case Format::tq1_0:   return {1, half, 256, 32, 1, false, 2};
    case Format::q2_k:    return {2, multipliers, 256, 16, 0, true};
    case Format::q3_k:    return {3, multipliers, 256, 16, 4};
    case Format::q4_k:    return {4, multipliers, 256, 32, 0, true};
    case Format::q5_k:    return {5, multipliers, 256, 32, 0, true};
    case Format::q6_k:    return {6, multipliers, 256, 16, 32};
    case Format::q1_0:    return with_table({1, half, 128, 32, 1}, kSigns);
    case Format::iq4_nl:  return with_table({4, half, 32, 32, 128}, kNonlinear);
    case Format::iq4_xs:  return with_table({4, multipliers, 256, 32, 128}, kNonlinear);
    case Format::mxfp4:   return with_table({4, power, 32, 32, 12}, kDoubledE2m1);
    case Format::nvfp4:   return with_table({4, minifloat, 16, 16, 12}, kDoubledE2m1);
    //                           run, {entries, values, high bits, shift signs, factor bits, unit}
    case Format::iq3_s:   return with_grid(32, {512, 4, 1, 0, 4, 1, {1, 3, 5, 7, 9, 11, 13, 15}});
    case Format::iq3_xxs:
      return with_grid(32, {256, 4, 0, 0, 4, 0.25f, {4, 12, 20, 28, 36, 44, 52, 62}});
    case Format::iq2_s:   return with_grid(16, {1024, 8, 2, 0, 4, 0.125f, {8, 25, 43}});
    case Format::iq2_xs:  return with_grid(16, {512, 8, 1, 0, 4, 0.125f, {8, 25, 43}});
    case Format::iq2_xxs: return with_grid(32, {256, 8, 0, 0, 4, 0.125f, {8, 25, 43}});
    case Format::iq1_s:   return with_grid(32, {2048, 8, 3, 1, 3, 0.125f, {-1, 0, 1}});
    case Format::iq1_m:   return with_grid(16, {2048, 8, 3, 4, 3, 0.125f, {-1, 0, 1}});
  }
  // clang-format on
  return {0};
}

template <Format kFormat>
static constexpr Coding kCodingOf = describe(kFormat);

static constexpr bool is_integer(Format format) { return format >= Format::int8; }
static constexpr bool is_plain_float(Format format) { return format < Format::fp8; }

// Where the bits of a quad's codes lie in the bytes of a step's lines.
//
// Each byte holds as many whole codes as fit, from its lowest bit. The bits left over at the top of
// all the lines, read as one sequence, hold the remaining quads. So most quads take one shift and
// one mask, where a plane of high bits would cost every quad five instructions.
struct BitField {
  int line;
  int shift;  // in the line's bytes
  int bits;   // 0 for no field
  int place;  // in the code
};
constexpr int kMostFields = 3;
constexpr uint32_t kEachByte = 0x01010101;

// The field's bits in a quad.
static constexpr uint32_t mask_of(BitField field) {
  return (((1u << field.bits) - 1) << field.place) * kEachByte;
}

static constexpr BitField field_of(int bits, int quad, int field) {
  const int whole = 8 / bits;
  const int spare = 8 % bits;
  if (quad < whole * bits) return {quad / whole, quad % whole * bits, field == 0 ? bits : 0, 0};
  const int first = (quad - whole * bits) * bits;
  const int line = first / spare + field;
  const int start = field == 0 ? first : line * spare;
  const int end = (line + 1) * spare < first + bits ? (line + 1) * spare : first + bits;
  if (start >= end) return {0, 0, 0, 0};
  return {line, whole * bits + start - line * spare, end - start, start - first};
}

// Calls work with the format as a compile-time constant.
template <Format kFormat>
struct FormatConstant {
  static constexpr Format value = kFormat;
};

template <int kFirst = 0, class Work>
static inline decltype(auto) with_format(Format format, const Work& work) {
  if constexpr (kFirst + 1 < kFormats) {
    if (format != Format{kFirst}) return with_format<kFirst + 1>(format, work);
  }
  return work(FormatConstant<Format{kFirst}>());
}

static inline const Coding& coding_of(Format format) {
  return with_format(format, [](auto known) -> const Coding& { return kCodingOf<known.value>; });
}

}  // namespace forerun
