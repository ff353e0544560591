#include "ops/adapter.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/prefetch.h"

namespace forerun {
namespace {

size_t weight_size(Format format) { return coding_of(format).bits / 8; }

template <size_t kSize>
void interleave(const uint8_t* row, int inputs, uint8_t* lane) {
  for (int i = 0; i < inputs; ++i) std::memcpy(lane + i * kPanel * kSize, row + i * kSize, kSize);
}

}  // namespace

Factor::Factor(const Kernels& kernels, Format format, int outputs, int inputs)
    : kernel_(
          &kernels.attention[static_cast<int>(format == Format::f16 ? KvType::f16 : KvType::f32)]),
      panel_bytes_(kPanel * inputs * weight_size(format)),
      outputs_(outputs),
      inputs_(inputs) {
  static_assert(kPanel == kKeyTile);
}

void Factor::pack(const uint8_t* weights, size_t stride, uint8_t* memory) {
  const size_t size = panel_bytes_ / kPanel / inputs_;
  for (int output = 0; output < outputs_; ++output) {
    uint8_t* lane = memory + output / kPanel * panel_bytes_ + output % kPanel * size;
    (size == 2 ? interleave<2> : interleave<4>)(weights + output * stride, inputs_, lane);
  }
  data_ = memory;
}

void Factor::fetch(int first, int end, size_t most_bytes) const {
  const size_t start = first * panel_bytes_;
  const size_t stop = std::min(std::min(end, panels()) * panel_bytes_, start + most_bytes);
  for (size_t at = start; at < stop; at += kCacheLine) prefetch_stream(data_ + at, to_first_level_);
}

void Factor::multiply(const float* x, int rows, int first, int end, float* out, int stride,
                      const uint8_t* upcoming) const {
  KvTile tiles[kMostPanels];
  for (int at = 0; at < end - first; ++at) {
    tiles[at] = {panel(first + at), at * kPanel, (at + 1) * kPanel, upcoming + at * panel_bytes_};
  }
  kernel_->score(x, rows, inputs_, tiles, end - first, out, stride);
}

Adapter::Adapter(const Kernels& kernels, Format format, std::span<const Source> sources)
    : kernels(kernels) {
  check(format == Format::f16 || format == Format::f32, "an adapter is f16 or f32");
  size_t bytes = 0;
  for (const auto& [base, a, b, rank, scale] : sources) {
    check(rank >= 1 && rank <= kLargestRank, "an adapter's rank must be 1 to 1024");
    LowRank update{rank, scale, {}, Factor(kernels, format, base.layout.outputs, rank), 0};
    update.bytes = update.b.bytes();
    for (int left = base.layout.inputs; left > 0; left -= kRankSegment) {
      update.a.emplace_back(kernels, format, rank, std::min(left, kRankSegment));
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
