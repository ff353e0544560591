#include "ops/adapter.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"

namespace forerun {
namespace {

size_t weight_size(Format format) { return coding_of(format).bits / 8; }

const MatmulKernel& kernel_for(const Kernels& kernels, Format format) {
  check(format == Format::f16 || format == Format::f32, "an adapter is f16 or f32");
  return kernels.matmul(Layout(format, 1, 1), true);
}

template <size_t kSize>
void interleave(const uint8_t* row, int inputs, uint8_t* lane) {
  for (int i = 0; i < inputs; ++i) std::memcpy(lane + i * kPanel * kSize, row + i * kSize, kSize);
}

}  // namespace

Factor::Factor(const MatmulKernel& kernel, Format format, int outputs, int inputs)
    : kernel_(&kernel), layout_(format, outputs, inputs, kStep, false, false, false, false, true) {
  layout_.padded_inputs = round_up(inputs, kernel.step);
  layout_.panel_bytes = kPanel * layout_.padded_inputs * weight_size(format);
  layout_.panels = kernel.panels;
  layout_.headers_start = layout_.factors_start = 0;
}

void Factor::pack(const uint8_t* weights, size_t stride, uint8_t* memory) {
  const size_t size = weight_size(layout_.format);
  for (int output = 0; output < layout_.outputs; ++output) {
    uint8_t* lane = memory + output / kPanel * layout_.panel_bytes + output % kPanel * size;
    (size == 2 ? interleave<2> : interleave<4>)(weights + output * stride, layout_.inputs, lane);
  }
  data_ = memory;
}

void Factor::prepare(const float* x, int row, int rows, float* tile) const {
  kernel_->prepare(x, {layout_, data_, nullptr}, tile + row * kernel_->step, rows);
}

void Factor::multiply(const float* tile, int rows, int first, int end, float* out,
                      size_t stride) const {
  Matrix part{layout_, nullptr, nullptr};
  for (int panel = first; panel < end; panel += kernel_->panels) {
    part.data = data_ + panel * layout_.panel_bytes;
    // A kernel that takes two panels is given a lone one twice, which reads no more memory.
    if (panel + kernel_->panels > end) part.layout.panel_bytes = 0;
    kernel_->tile[rows - 1]({
        .matrix = &part,
        .panel = 0,
        .rows = rows,
        .prepared = tile,
        .bias = nullptr,
        .out = out + (panel - first) * kPanel,
        .out_stride = stride,
        .prefetch_start = layout_.prefetch_bytes,
        .prefetch_divisor = 1,
    });
  }
}

Adapter::Adapter(const Kernels& kernels, Format format, std::span<const Source> sources)
    : kernels(kernels), kernel(kernel_for(kernels, format)) {
  size_t bytes = 0;
  for (const auto& [base, a, b, rank, scale] : sources) {
    check(rank >= 1 && rank <= kLargestRank, "an adapter's rank must be 1 to 1024");
    LowRank update{rank, scale, {}, Factor(kernel, format, base.layout.outputs, rank), 0};
    update.bytes = update.b.bytes();
    for (int left = base.layout.inputs; left > 0; left -= kRankSegment) {
      update.a.emplace_back(kernel, format, rank, std::min(left, kRankSegment));
      update.bytes += update.a.back().bytes();
    }
    bytes += update.bytes;
    check(entries_.emplace(base.data, Entry{base, std::move(update)}).second,
          "an adapter changes a matrix twice");
  }

  const size_t size = weight_size(format);
  uint8_t* memory = memory_.reserve<uint8_t>(bytes);
  auto pack = [&](Factor& factor, const uint8_t* weights, int width) {
    factor.pack(weights, width * size, memory);
    memory += factor.bytes();
  };
  for (const Source& source : sources) {
    LowRank& update = entries_.at(source.base.data).update;
    for (size_t at = 0; at < update.a.size(); ++at) {
      pack(update.a[at], source.a + at * kRankSegment * size, source.base.layout.inputs);
    }
    pack(update.b, source.b, source.rank);
  }
}

const LowRank* Adapter::find(const Matrix& base) const {
  const auto found = entries_.find(base.data);
  if (found == entries_.end()) return nullptr;
  const Layout& own = found->second.base.layout;
  check(own.outputs == base.layout.outputs && own.inputs == base.layout.inputs,
        "an adapter was made for a matrix of another shape");
  return &found->second.update;
}

}  // namespace forerun
