// Kernels over one row of any length: norms, activations, and the parts of a softmax.
#pragma once

#include "kernels/generic/vectors.h"
#include "kernels/kernels.h"

namespace forerun {
namespace {

void normalize(const float* x, int count, float epsilon, bool centred, const float* gain,
               const float* bias, float* out) {
  float mean = 0;
  if (centred) {
    Floats total{};
    for (int i = 0; i < count; i += kLanes) total += load_some(x + i, count - i, 0);
    mean = sum_lanes(total) / count;
  }
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats deviation = load_some(x + i, count - i, mean) - mean;
    squares = multiply_add(deviation, deviation, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / count + epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Floats result = (load_some(x + i, left, 0) - mean) * scale * load_some(gain + i, left, 0);
    if (bias) result += load_some(bias + i, left, 0);
    store_some(out + i, left, result);
  }
}

FORERUN_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// The standard normal distribution function, within 1e-7 (Abramowitz and Stegun, 26.2.17).
FORERUN_INLINE Floats normal_cdf(Floats x) {
  constexpr float kSeries[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f,
                               0.319381530f};
  const Floats t = 1.f / (1.f + 0.2316419f * abs(x));
  Floats series{};
  for (float coefficient : kSeries) series = (series + coefficient) * t;
  const Floats tail = 0.39894228f * exp(-0.5f * x * x) * series;
  return x > 0.f ? 1.f - tail : tail;
}

FORERUN_INLINE Floats activated(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return x / (1.f + exp(-x));
    case Activation::relu:
      return max(x, Floats{});
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::tanh:
      return 2.f * sigmoid(2.f * x) - 1.f;
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::relu_squared:
      return max(x, Floats{}) * max(x, Floats{});
    case Activation::identity:
      return x;
  }
  __builtin_unreachable();
}

void activate(Activation activation, const float* x, const float* factor, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats result = activated(activation, load_some(x + i, count - i, 0));
    if (factor) result *= load_some(factor + i, count - i, 0);
    store_some(out + i, count - i, result);
  }
}

void clamped_swiglu(const float* gate, const float* up, float limit, float slope, int count,
                    float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats capped = min(splat(limit), load_some(gate + i, count - i, 0));
    const Floats factor = clamp(load_some(up + i, count - i, 0), -limit, limit) + 1.f;
    store_some(out + i, count - i, capped * sigmoid(capped * slope) * factor);
  }
}

void add_scaled(const float* x, float factor, int count, float* sum) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_some(sum + i, left, load_some(sum + i, left, 0) + load_some(x + i, left, 0) * factor);
  }
}

// The largest value that is not NaN.
float maximum(const float* x, int count) {
  const Floats least = splat(-kInfinity);
  Floats most = least;
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    most = max(max(load<Floats>(x + i), max(load<Floats>(x + i + kLanes), least)), most);
  }
  for (; i < count; i += kLanes) most = max(load_some(x + i, count - i, -kInfinity), most);
  return max_lanes(most);
}

float exponentiate(const float* x, int count, float shift, float scale, float* out) {
  Floats total{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats result = exp((load_some(x + i, count - i, -kInfinity) - shift) * scale);
    store_some(out + i, count - i, result);
    total += result;
  }
  return sum_lanes(total);
}

uint32_t stream(const uint8_t* data, size_t bytes, bool prefetches) {
  Words seen{};
  for (size_t offset = 0; offset < bytes / kStreams; offset += kCacheLine) {
    FORERUN_UNROLL
    for (size_t part = 0; part < kStreams; ++part) {
      const uint8_t* line = data + part * (bytes / kStreams) + offset;
      if (prefetches) prefetch(line + kPrefetchBytes);
      FORERUN_UNROLL
      for (int i = 0; i < kCacheLine; i += kVectorBytes) seen ^= load<Words>(line + i);
    }
  }
  uint32_t folded = 0;
  for (int lane = 0; lane < kLanes; ++lane) folded ^= seen[lane];
  return folded;
}

}  // namespace
}  // namespace forerun
