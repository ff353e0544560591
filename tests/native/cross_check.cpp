// Checks the processor's best kernels against the portable ones, and that a row's result does not
// depend on the rows beside it. It needs no Python, so `make neon-check` can run it under qemu.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "ops/ops.h"
#include "weights/ggml_blocks.h"
#include "weights/pack.h"

namespace forerun {
namespace {

using Floats = std::vector<float>;

// Rows beyond two tiles and one segment of attention. No width needs padding.
constexpr int kRows = 270, kWidth = 96, kHeadDim = 48, kBlockSize = 16;
constexpr int kBlocks = ceil_div(kRows, kBlockSize);

struct Case {
  Format format;
  KvType kv;
  bool exact;
  float tolerance;  // of the error's norm, relative to the result's
};

Floats random_floats(size_t count, int seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Weights of about 0.1. Blocks are random bytes that give finite scales, and factors bring each
// output to that size.
void pack_random(Device& device, const Matrix& matrix) {
  const Format format = matrix.layout.format;
  const Floats weights = random_floats(kWidth * kWidth, 1, 0.1f);
  std::mt19937 random(3);
  std::vector<uint8_t> bytes(4 * kWidth * kWidth);
  for (uint8_t& byte : bytes) byte = random() & (format == Format::fp8 ? 0xbf : 0xbb);
  if (format == Format::fp8) {
    return pack_codes(device, matrix, bytes.data(), Floats(weights.size(), 0.2f).data(), nullptr);
  }
  if (!matrix.layout.has_factors) {
    return pack_floats(device, matrix, weights.data(), Format::f32, nullptr);
  }
  const Grid& grid = coding_of(format).grid;
  std::vector<int8_t> values(grid.entries * grid.values);
  for (int8_t& value : values) value = grid.levels[random() % (grid.values == 4 ? 8 : 3)];
  Floats factors(kWidth, 1.f), row(kWidth);
  pack_blocks(device, matrix, bytes.data(), factors.data(), values);
  for (int output = 0; output < kWidth; ++output) {
    unpack_row(device.kernels, matrix, output, row.data());
    factors[output] = 0.3f / std::max({std::ranges::max(row), -std::ranges::min(row), 1e-20f});
  }
  pack_blocks(device, matrix, bytes.data(), factors.data(), values);
}

// One layer with every kind of kernel in it, run over all rows in passes of 1, 2, ... most_rows.
Floats run_layer(const std::string& isa, const Case& test, int threads, int most_rows) {
  Device device(isa, threads);
  const bool has_factors = test.format > Format::int4_k;
  const Layout layout(test.format, kWidth, kWidth, kStep, false, false, false, has_factors);
  std::vector<uint8_t> packed(layout.bytes);
  const Matrix matrix{layout, packed.data(), nullptr};
  pack_random(device, matrix);
  const KvLayout kv_layout(test.kv, 1, kWidth / kHeadDim, kHeadDim, kBlockSize);
  std::vector<uint8_t> pages(kv_layout.bytes(kBlocks));

  Program program(device);
  const Value input = program.input(kWidth);
  const Value normal = normalize(program, input, Floats(kWidth, 1.f), {}, 1e-6f, false);
  const Value keys = linears(program, normal, {{matrix, {}}}, test.exact)[0];
  const Value mixed = attention(program, normal, keys, input, {kv_layout, kBlocks, pages.data()},
                                {0, 0.15f, 0, 0.f, 0});
  const StateLayout state_layout({{kWidth, 3}}, {{2, kHeadDim, kHeadDim, true}});
  Buffer slots;
  const StateCache states{state_layout, 2, 0, slots.reserve<float>(2 * state_layout.slot_floats)};
  const Value near =
      convolve(program, input, states, 0, random_floats(4 * kWidth, 4, 0.5f), {}, Activation::silu);
  const Value steps = slice(program, input, 0, 2);
  const Value far = recur(program, {near, normal, input, steps, steps}, states, 0,
                          {false, {-0.1f, -1.f}, {0.f, 0.f}, {}, 0.f, 100.f});
  program.finish({add(program, far, gate(program, keys, mixed, Activation::silu))});

  std::vector<int32_t> table(kBlocks);
  for (int block = 0; block < kBlocks; ++block) table[block] = kBlocks - 1 - block;
  Floats x = random_floats(kRows * kWidth, 2, 1.f);
  Floats out(x.size());
  for (int start = 0, pass = 0; start < kRows; ++pass) {
    const int rows = std::min(pass % most_rows + 1, kRows - start);
    Batch batch;
    batch.add(std::vector<int32_t>(rows), start, {}, {table}, 0,
              {pass ? 1 - pass % 2 : kNoSlot, {{rows, pass % 2}}});
    program.run(batch, rows, {&x[start * kWidth]}, {&out[start * kWidth]});
    start += rows;
  }
  return out;
}

double relative_error(const Floats& result, const Floats& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    error += std::pow(result[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

bool finds_what_a_scan_does(const Kernels& kernels) {
  const Floats x = random_floats(1001, 3, 1.f);
  const auto above = std::find_if(x.begin(), x.end(), [](float value) { return value > 2.5f; });
  return kernels.next_above(x.data(), 0, 1001, 2.5f) == above - x.begin();
}

int check_all(const std::string& isa) {
  std::vector<Case> cases = {
      {Format::f32, KvType::f32, true, 1e-5f},    {Format::f16, KvType::f16, false, 1e-4f},
      {Format::bf16, KvType::f16, false, 5e-3f},  {Format::int8, KvType::f32, true, 1e-5f},
      {Format::int8, KvType::int8, false, 2e-2f}, {Format::int4, KvType::f16, false, 2e-2f},
      {Format::fp8, KvType::f16, false, 5e-3f},
  };
  for (int format = static_cast<int>(Format::int4_k); format < kFormats; ++format) {
    cases.push_back({Format{format}, KvType::f16, false, 3e-2f});
  }
  int failures = !finds_what_a_scan_does(Device(isa, 1).kernels);
  for (const Case& test : cases) {
    const Floats alone = run_layer(isa, test, 1, 1);
    const double error = relative_error(alone, run_layer("portable", test, 1, 1));
    const bool same_bits = alone == run_layer(isa, test, 3, 30);
    std::printf("%s, format %d, KV type %d: error %.1e, %s bits in batches\n", isa.c_str(),
                static_cast<int>(test.format), static_cast<int>(test.kv), error,
                same_bits ? "the same" : "OTHER");
    failures += !(error <= test.tolerance && same_bits);
  }
  return failures;
}

}  // namespace
}  // namespace forerun

int main(int count, char** arguments) {
  const std::string best = forerun::supported_isas().front();
  if (count == 2 && best == arguments[1]) return forerun::check_all(best);
  std::printf("Name the instruction set that is expected. The best one here is %s.\n",
              best.c_str());
  return EXIT_FAILURE;
}
