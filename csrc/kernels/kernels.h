// The table of kernels that each instruction set fills in, from the templates in generic/.
//
// Every kernel gives each output one summation order, whatever the number of rows or queries
// beside it. That is what makes a row's result independent of its batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention_kernel.h"
#include "kernels/matmul_kernel.h"

namespace forerun {

enum class Activation { silu, relu, gelu, gelu_tanh, tanh, sigmoid, relu_squared, identity };

constexpr int kStrip = 32;  // columns of a recurrent state that are worked on together

// One token's work on one strip M [key_dim][32] of a head's state:
//
//   M = decay * M + outer(key, gain * (value - decay * recalled)),   out = M.T query + skip * value
struct StripStep {
  int key_dim;
  const float* from;
  float* to;    // gets the new strip unless null, and may be `from`
  float* save;  // gets it too unless null, without filling the caches; aligned to a line
  const float* key;
  const float* value;  // [32]
  float decay;
  float gain;
  float* recalled;        // [32]: M.T key before the step. Null without the delta rule.
  const float* next_key;  // unless null, the step leaves this key's `recalled` behind
  const float* query;     // null for no result
  float skip;
  float* out;  // [columns]
  int columns;
  const char* upcoming;  // is prefetched, moving on by the stride with each of the key's values
  size_t upcoming_stride;
  bool to_first_level;  // see `prefetch_stream`
};

constexpr int kSketchBlock = 4096;  // outputs
constexpr int kSketchAxes = 16;
constexpr int kSignGroup = 8;
constexpr int kMostCountPlanes = 16;

// Inputs whose signs count 2^shift each where they agree with those of an output's weights.
struct SignGroup {
  size_t inputs[kSignGroup];
  uint32_t flips[kSignGroup];  // all ones for a negative input
  int shift;
  int planes;  // the bits that a count can have after this group
};

// out = (count - half_count) * unit * scale + coordinates . along + offset, for one block.
struct SketchTask {
  const uint32_t* signs;      // [inputs][128]; bit b of word w is that of output 128 * b + w
  const int8_t* coordinates;  // [256 panels][axes][16 outputs]
  const float* scales;
  const SignGroup* groups;
  int group_count;
  const float* along;  // [axes]
  float offset;
  float unit;
  float half_count;
  float* out;
};

struct Kernels {
  const char* name;

  ChooseMatmul* matmul;
  // Quantizes weights [inputs][16 outputs], a group's or fewer, to its header and lines.
  void (*quantize)(const float* weights, int inputs, Format format, uint8_t* header,
                   uint8_t* lines);

  AttentionKernel attention[3];  // by KvType

  // out = (x - mean) / sqrt(mean square + epsilon) * gain + bias. The mean is 0 unless `centred`.
  void (*normalize)(const float* x, int count, float epsilon, bool centred, const float* gain,
                    const float* bias, float* out);
  // out = activation(x), times `factor` unless that is null.
  void (*activate)(Activation activation, const float* x, const float* factor, int count,
                   float* out);
  // With g = min(gate, limit), out = g * sigmoid(slope * g) * (clamp(up, -limit, limit) + 1).
  void (*clamped_swiglu)(const float* gate, const float* up, float limit, float slope, int count,
                         float* out);
  // sum += x * factor
  void (*add_scaled)(const float* x, float factor, int count, float* sum);

  // out = activation(sum of inputs[tap] * weights[tap * stride] + bias), for a multiple of 32.
  // Unless `upcoming` is null, it and the next row of `out`, a stride on, are prefetched.
  void (*convolve)(const float* const* inputs, int taps, const float* weights, size_t stride,
                   const float* bias, Activation activation, int count, const float* upcoming,
                   float* out);
  // A non-temporal copy of whole, aligned lines. `finish_saves` must follow.
  void (*copy_past_caches)(const float* from, int count, float* to);
  // Fills in `recalled`, with the bits that a step given this key as its `next_key` would leave.
  void (*recall)(const StripStep& step);
  void (*advance)(const StripStep& step);

  float (*maximum)(const float* x, int count);
  // out = exp((x - shift) * scale). Returns the sum.
  float (*exponentiate)(const float* x, int count, float shift, float scale, float* out);
  // The first index from `start` on whose value exceeds `threshold`, or `count`.
  int (*next_above)(const float* x, int start, int count, float threshold);
  // The sum of the weights that rank before `weight`: larger ones, and equal ones before `token`.
  float (*mass_before)(const float* weights, int count, float weight, int token);
  // Like `next_above`, but it also passes over tokens whose weight is at most `bar` times their
  // uniform noise, which is stirred from counter + token * kGolden.
  int (*next_contender)(const float* weights, int start, int count, float floor, float bar,
                        uint64_t counter);
  void (*estimate)(const SketchTask& task);
  // Reads `bytes`, a multiple of 256, as fast as memory allows.
  uint32_t (*stream)(const uint8_t* data, size_t bytes, bool prefetch);
};

}  // namespace forerun
