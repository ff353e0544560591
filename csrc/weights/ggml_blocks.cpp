#include "weights/ggml_blocks.h"

#include <bit>
#include <initializer_list>

#include "core/numbers.h"

namespace forerun {
namespace {

using Bytes = const uint8_t*;

uint16_t half_at(Bytes at) { return load<uint16_t>(at); }

// GGML's usual order: each kRun bytes give their lowest field to kRun weights, then their next
// field, and so on. The fields become bits kPlace and up of the codes.
template <int kCount, int kBits, int kRun, int kPlace = 0>
void read_fields(Bytes __restrict from, uint8_t* __restrict codes) {
  for (int start = 0; start < kCount; from += kRun) {
    for (int shift = 0; shift < 8; shift += kBits, start += kRun) {
      for (int i = 0; i < kRun; ++i) {
        const int field = from[i] >> shift & ((1 << kBits) - 1);
        codes[start + i] =
            static_cast<uint8_t>(kPlace ? codes[start + i] | field << kPlace : field);
      }
    }
  }
}

// A scale, perhaps an offset, perhaps a word of fifth bits, and 16 bytes of nibbles.
template <bool kOffset, bool kFifthBits>
void read_small(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  if (kOffset) fields.offset = half_at(block + 2);
  Bytes rest = block + (kOffset ? 4 : 2);
  read_fields<32, 4, 16>(rest + (kFifthBits ? 4 : 0), fields.codes);
  if (kFifthBits) read_fields<32, 1, 1, 4>(rest, fields.codes);
}

void read_q8_0(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  for (int i = 0; i < 32; ++i) fields.codes[i] = block[2 + i] ^ 0x80;
}

template <int kCount, int kBits>
void read_in_order(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  read_fields<kCount, kBits, 1>(block + 2, fields.codes);
}

void read_tq2_0(Bytes block, BlockFields& fields) {
  read_fields<256, 2, 32>(block, fields.codes);
  fields.scales[0] = half_at(block + 64);
}

void read_tq1_0(Bytes block, BlockFields& fields) {
  uint8_t* code = fields.codes;
  for (int run : {32, 16, 4}) {
    for (int digit = 0, power = 1; digit < (run == 4 ? 4 : 5); ++digit, power *= 3) {
      for (int i = 0; i < run; ++i)
        *code++ = static_cast<uint8_t>((block[i] * power & 0xff) * 3 >> 8);
    }
    block += run;
  }
  fields.scales[0] = half_at(block);
}

void read_mxfp4(Bytes block, BlockFields& fields) {
  fields.scales[0] = block[0];
  read_fields<32, 4, 16>(block + 1, fields.codes);
}

// GGML reads E4M3's NaN as zero, and ignores the sign.
void read_nvfp4(Bytes block, BlockFields& fields) {
  for (int run = 0; run < 4; ++run) fields.scales[run] = block[run] == 0x7f ? 0 : block[run] & 0x7f;
  read_fields<64, 4, 8>(block + 4, fields.codes);
}

void read_q2_k(Bytes block, BlockFields& fields) {
  for (int run = 0; run < 16; ++run) {
    fields.multipliers[run] = block[run] & 0xf;
    fields.offset_multipliers[run] = block[run] >> 4;
  }
  read_fields<256, 2, 32>(block + 16, fields.codes);
  fields.scales[0] = half_at(block + 80);
  fields.offset = half_at(block + 82);
}

template <int kRuns>
void centre_multipliers(const uint8_t (&codes)[kRuns], BlockFields& fields) {
  for (int run = 0; run < kRuns; ++run)
    fields.multipliers[run] = static_cast<int8_t>(codes[run] - 32);
}

void read_q3_k(Bytes block, BlockFields& fields) {
  read_fields<256, 2, 32>(block + 32, fields.codes);
  read_fields<256, 1, 32, 2>(block, fields.codes);
  uint8_t multipliers[16];
  read_fields<16, 4, 8>(block + 96, multipliers);
  read_fields<16, 2, 4, 4>(block + 104, multipliers);
  centre_multipliers(multipliers, fields);
  fields.scales[0] = half_at(block + 108);
}

// The last four runs have their low nibbles in the last four bytes, and their top two bits above
// the first four runs' six.
template <bool kFifthBits>
void read_q4_k(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  fields.offset = half_at(block + 2);
  for (int i = 0; i < 4; ++i) {
    const int of_scale = block[4 + i], of_offset = block[8 + i], nibbles = block[12 + i];
    fields.multipliers[i] = of_scale & 63;
    fields.offset_multipliers[i] = of_offset & 63;
    fields.multipliers[4 + i] = static_cast<int8_t>((nibbles & 0xf) | of_scale >> 6 << 4);
    fields.offset_multipliers[4 + i] = static_cast<int8_t>(nibbles >> 4 | of_offset >> 6 << 4);
  }
  read_fields<256, 4, 32>(block + (kFifthBits ? 48 : 16), fields.codes);
  if (kFifthBits) read_fields<256, 1, 32, 4>(block + 16, fields.codes);
}

void read_q6_k(Bytes block, BlockFields& fields) {
  read_fields<256, 4, 64>(block, fields.codes);
  read_fields<256, 2, 32, 4>(block + 128, fields.codes);
  std::memcpy(fields.multipliers, block + 192, 16);
  fields.scales[0] = half_at(block + 208);
}

void read_iq4_xs(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  uint8_t multipliers[8];
  read_fields<8, 4, 1>(block + 4, multipliers);
  read_fields<8, 2, 1, 4>(block + 2, multipliers);
  centre_multipliers(multipliers, fields);
  read_fields<256, 4, 16>(block + 8, fields.codes);
}

// Eight signs from seven: an even number of them are negative.
uint32_t with_parity(uint32_t seven) { return seven | (std::popcount(seven) & 1u) << 7; }

// Four times seven signs, and then the factor.
void read_signs_and_factor(Bytes at, BlockFields::GridStep& step) {
  const auto word = load<uint32_t>(at);
  step.signs = 0;
  for (int i = 0; i < 4; ++i) step.signs |= with_parity(word >> 7 * i & 0x7f) << 8 * i;
  step.factors[0] = static_cast<uint8_t>(word >> 28);
}

// Indices from their low bytes, and high bits that lie `apart` bits from one index to the next.
void read_indices(Bytes low, int count, unsigned high, int bits, int apart, uint16_t* indices) {
  for (int i = 0; i < count; ++i) {
    indices[i] = static_cast<uint16_t>(low[i] | (high >> i * apart & ((1 << bits) - 1)) << 8);
  }
}

// A block that starts with its scale, and whose steps can be read one by one.
template <void kReadStep(Bytes after_scale, int index, BlockFields::GridStep&)>
void read_grid(Bytes block, BlockFields& fields) {
  fields.scales[0] = half_at(block);
  for (int i = 0; i < kSuperblockSteps; ++i) kReadStep(block + 2, i, fields.steps[i]);
}

void read_iq3_s(Bytes from, int i, BlockFields::GridStep& step) {
  read_indices(from + 8 * i, 8, from[64 + i], 1, 1, step.indices);
  step.signs = load<uint32_t>(from + 72 + 4 * i);
  step.factors[0] = from[104 + i / 2] >> i % 2 * 4 & 0xf;
}

void read_iq3_xxs(Bytes from, int i, BlockFields::GridStep& step) {
  read_indices(from + 8 * i, 8, 0, 0, 0, step.indices);
  read_signs_and_factor(from + 64 + 4 * i, step);
}

void read_iq2_s(Bytes from, int i, BlockFields::GridStep& step) {
  read_indices(from + 4 * i, 4, from[64 + i], 2, 2, step.indices);
  step.signs = load<uint32_t>(from + 32 + 4 * i);
  read_fields<2, 4, 1>(from + 72 + i, step.factors);
}

void read_iq2_xs(Bytes from, int i, BlockFields::GridStep& step) {
  step.signs = 0;
  for (int j = 0; j < 4; ++j) {
    const uint16_t both = half_at(from + 8 * i + 2 * j);
    step.indices[j] = both & 511;
    step.signs |= with_parity(both >> 9) << 8 * j;
  }
  read_fields<2, 4, 1>(from + 64 + i, step.factors);
}

void read_iq2_xxs(Bytes from, int i, BlockFields::GridStep& step) {
  read_indices(from + 8 * i, 4, 0, 0, 0, step.indices);
  read_signs_and_factor(from + 8 * i + 4, step);
}

void read_iq1_s(Bytes from, int i, BlockFields::GridStep& step) {
  const uint16_t rest = half_at(from + 32 + 2 * i);
  read_indices(from + 4 * i, 4, rest, 3, 3, step.indices);
  step.factors[0] = rest >> 12 & 7;
  step.signs = rest >> 15;
}

// The scale is in the top nibbles of the four words that hold the factors.
void read_iq1_m(Bytes block, BlockFields& fields) {
  fields.scales[0] = 0;
  for (int i = 0; i < 4; ++i) fields.scales[0] |= half_at(block + 48 + 2 * i) >> 12 << 4 * i;
  for (int i = 0; i < kSuperblockSteps; ++i) {
    BlockFields::GridStep& step = fields.steps[i];
    const uint16_t nibbles = half_at(block + 32 + 2 * i);
    read_indices(block + 4 * i, 4, nibbles, 3, 4, step.indices);
    step.signs = 0;
    for (int j = 0; j < 4; ++j) step.signs |= (nibbles >> (4 * j + 3) & 1u) << j;
    const int factors = half_at(block + 48 + i / 2 * 2) >> i % 2 * 6;
    step.factors[0] = factors & 7;
    step.factors[1] = factors >> 3 & 7;
  }
}

}  // namespace

BlockType block_type_of(Format format) {
  // clang-format off
  switch (format) {
    case Format::int8:    return {32, 34, read_q8_0};
    case Format::int4:
    case Format::iq4_nl:  return {32, 18, read_small<false, false>};
    case Format::q4_1:    return {32, 20, read_small<true, false>};
    case Format::q5_0:    return {32, 22, read_small<false, true>};
    case Format::q5_1:    return {32, 24, read_small<true, true>};
    case Format::q2_0:    return {64, 18, read_in_order<64, 2>};
    case Format::q1_0:    return {128, 18, read_in_order<128, 1>};
    case Format::tq2_0:   return {256, 66, read_tq2_0};
    case Format::tq1_0:   return {256, 54, read_tq1_0};
    case Format::mxfp4:   return {32, 17, read_mxfp4};
    case Format::nvfp4:   return {64, 36, read_nvfp4};
    case Format::q2_k:    return {256, 84, read_q2_k};
    case Format::q3_k:    return {256, 110, read_q3_k};
    case Format::q4_k:    return {256, 144, read_q4_k<false>};
    case Format::q5_k:    return {256, 176, read_q4_k<true>};
    case Format::q6_k:    return {256, 210, read_q6_k};
    case Format::iq4_xs:  return {256, 136, read_iq4_xs};
    case Format::iq3_s:   return {256, 110, read_grid<read_iq3_s>};
    case Format::iq3_xxs: return {256, 98, read_grid<read_iq3_xxs>};
    case Format::iq2_s:   return {256, 82, read_grid<read_iq2_s>};
    case Format::iq2_xs:  return {256, 74, read_grid<read_iq2_xs>};
    case Format::iq2_xxs: return {256, 66, read_grid<read_iq2_xxs>};
    case Format::iq1_s:   return {256, 50, read_grid<read_iq1_s>};
    case Format::iq1_m:   return {256, 56, read_iq1_m};
    default:              return {0, 0, nullptr};
  }
  // clang-format on
}

}  // namespace forerun
