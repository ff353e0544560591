#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>

#include "core/check.h"
#include "sampling/noise.h"
#include "sampling/softmax.h"

namespace forerun {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

// Ties go to the lower id, so every ranking is a total order.
bool better(Scored a, Scored b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

// The best `count` of the tokens offered in order of id.
class Leaders {
 public:
  Leaders(int count, float floor) : count_(count), bar_(floor) {}

  // After this, offering so many tokens allocates nothing.
  void reserve(size_t tokens) { heap_.reserve(std::min(count_ + 1, tokens)); }

  // The score that a token must exceed to enter.
  float bar() const { return bar_; }

  void offer(Scored entry) {
    if (!(entry.score > bar_)) return;
    heap_.push_back(entry);
    std::push_heap(heap_.begin(), heap_.end(), better);
    if (heap_.size() > count_) {
      std::pop_heap(heap_.begin(), heap_.end(), better);
      heap_.pop_back();
    }
    if (heap_.size() == count_) bar_ = heap_.front().score;
  }

  std::vector<Scored> ranked() {
    std::sort_heap(heap_.begin(), heap_.end(), better);
    return std::move(heap_);
  }

 private:
  size_t count_;
  float bar_;
  std::vector<Scored> heap_;  // the worst at the front
};

// Calls visit(token) for each value above bar(), which may rise on the way.
template <class Bar, class Visit>
void scan(const Kernels& kernels, std::span<const float> values, const Bar& bar,
          const Visit& visit) {
  const int size = static_cast<int>(values.size());
  for (int token = 0; token < size; ++token) {
    if (!(values[token] > bar())) token = kernels.next_above(values.data(), token, size, bar());
    if (token < size) visit(token);
  }
}

std::vector<Scored> best(const Kernels& kernels, std::span<const float> values, int count,
                         float floor) {
  Leaders leaders(count, floor);
  scan(
      kernels, values, [&] { return leaders.bar(); },
      [&](int token) { leaders.offer({token, values[token]}); });
  return leaders.ranked();
}

void penalize(const LogitEdits& edits, std::vector<float>& logits) {
  // By token: -1 if unseen or already penalised, else how often the output holds it.
  thread_local std::vector<int> uses;
  uses.resize(std::max(uses.size(), logits.size()), -1);
  for (int i = 0; i < std::ssize(edits.history); ++i) {
    const auto token = static_cast<size_t>(edits.history[i]);
    if (token < logits.size()) uses[token] = std::max(uses[token], 0) + (i >= edits.prompt_length);
  }
  for (size_t token : edits.history) {
    if (token >= logits.size() || uses[token] < 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / edits.repetition_penalty : logit * edits.repetition_penalty;
    logit = std::min(logit, std::numeric_limits<float>::max());
    if (uses[token] > 0) logit -= edits.frequency_penalty * uses[token] + edits.presence_penalty;
    uses[token] = -1;
  }
}

std::span<const float> edited(std::span<const float> logits, const LogitEdits& edits) {
  check(edits.bias_tokens.size() == edits.bias_values.size(), "each bias needs one value");
  if (edits.allowed.empty() && edits.banned.empty() && edits.bias_tokens.empty() &&
      edits.history.empty()) {
    return logits;
  }
  thread_local std::vector<float> copy;
  copy.assign(logits.begin(), logits.end());
  for (size_t first = 0; first < copy.size() && !edits.allowed.empty(); first += 32) {
    const uint32_t bits = first / 32 < edits.allowed.size() ? edits.allowed[first / 32] : 0;
    for (size_t token = first; token < std::min(copy.size(), first + 32) && ~bits; ++token) {
      if (!(bits >> (token - first) & 1)) copy[token] = kBanned;
    }
  }
  for (size_t token : edits.banned) {
    if (token < copy.size()) copy[token] = kBanned;
  }
  for (size_t i = 0; i < edits.bias_tokens.size(); ++i) {
    const auto token = static_cast<size_t>(edits.bias_tokens[i]);
    if (token < copy.size()) copy[token] += edits.bias_values[i];
  }
  penalize(edits, copy);
  return copy;
}

double mass_of(std::span<const Scored> entries) {
  double mass = 0;
  for (Scored entry : entries) mass += entry.score;
  return mass;
}

// Keeps the fewest best entries whose mass reaches `wanted`, in linear time.
void keep_nucleus(std::vector<Scored>& entries, double wanted) {
  auto low = entries.begin();  // all before this are kept
  auto high = entries.end();   // all from this on are dropped
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, better);
    const double mass = mass_of({low, middle});
    if (mass >= wanted) {
      high = middle;
    } else {
      wanted -= mass;
      low = middle;
    }
  }
  entries.erase(high, entries.end());
}

bool truncates(const SamplingFilters& filters) {
  return filters.top_k > 0 || filters.top_p < 1 || filters.min_p > 0;
}

// The tokens that min-p, then top-k, then top-p leave, with their weights, in order of id.
std::vector<Scored> survivors(const Kernels& kernels, const Softmax& weights,
                              const SamplingFilters& filters) {
  std::vector<Scored> kept;
  auto collect = [&](float floor) {
    kept.clear();
    scan(
        kernels, weights.values, [=] { return floor; },
        [&](int token) { kept.push_back({token, weights.values[token]}); });
    return mass_of(kept);
  };
  const float floor = std::nextafter(filters.min_p, 0.f);
  double mass = weights.total;
  if (filters.top_k > 0) {
    kept = best(kernels, weights.values, filters.top_k, floor);
    mass = mass_of(kept);
  } else if (filters.min_p > 0) {
    mass = collect(floor);
  } else {
    // The nucleus is usually a few tokens, so look among the heavy ones first.
    for (float heavy : {1e-2f, 1e-3f, 1e-4f, 1e-6f, 0.f}) {
      if (collect(heavy) >= filters.top_p * mass) break;
    }
  }
  if (filters.top_p < 1) keep_nucleus(kept, filters.top_p * mass);
  std::sort(kept.begin(), kept.end(), [](Scored a, Scored b) { return a.token < b.token; });
  return kept;
}

// Offers a token under its Gumbel-max score, weight / time, here called its speed.
void enter(Leaders& leaders, const Noise& noise, int token, double weight) {
  const double uniform = noise.uniform(token);
  if (weight <= leaders.bar() * uniform) return;
  leaders.offer({token, static_cast<float>(weight / Noise::time(uniform))});
}

// The `count` fastest of the tokens whose weights rank before `cutoff`.
std::vector<Scored> fastest(const Kernels& kernels, const Softmax& weights, const Noise& noise,
                            Scored cutoff, int count) {
  const std::span<const float> values = weights.values;
  const float floor = std::nextafter(cutoff.score, 0.f);
  const int parts = weights.threads();
  std::vector<Leaders> by_part(parts, Leaders(count, 0.f));
  for (Leaders& leaders : by_part) leaders.reserve(values.size());
  weights.each(parts, [&](int part) {
    Leaders leaders = std::move(by_part[part]);  // off the cache line that the others write
    const int end = static_cast<int>(values.size() * (part + 1) / parts);
    for (int token = static_cast<int>(values.size() * part / parts); token < end; ++token) {
      const auto hopeless = static_cast<float>(leaders.bar() * Noise::kLeastUniform);
      token = kernels.next_contender(values.data(), token, end, std::max(floor, hopeless),
                                     leaders.bar(), noise.counter());
      if (token < end && better({token, values[token]}, cutoff)) {
        enter(leaders, noise, token, values[token]);
      }
    }
    by_part[part] = std::move(leaders);
  });
  std::vector<Scored> found;
  for (Leaders& leaders : by_part) std::ranges::copy(leaders.ranked(), std::back_inserter(found));
  std::ranges::sort(found, better);
  found.resize(std::min<size_t>(found.size(), count));
  return found;
}

// A nucleus may hold most of the vocabulary, so it is never listed. The fastest tokens are found
// first, and only they are tested: a token is inside if those before it weigh less than top-p.
std::vector<Scored> fastest_in_nucleus(const Kernels& kernels, const Softmax& weights, float top_p,
                                       const Noise& noise, int count) {
  constexpr int kSpares = 3;
  const std::span<const float> values = weights.values;
  const int size = static_cast<int>(values.size());
  const float wanted = top_p * weights.total;
  // All the tokens that are lighter than this weigh too little together to reach the nucleus.
  const float light = 0.5f * (1 - top_p) * weights.total / size;
  Scored outside{size, light > 0 ? std::min(light, 0.5f) : 0.f};  // the best known to be
  Scored inside{-1, 1.f};                                         // the worst known to be
  auto is_inside = [&](int token) {
    const Scored own{token, values[token]};
    if (!better(own, outside)) return false;
    if (!better(inside, own)) return true;
    const float before = weights.mass_before(token);
    const bool holds = before < wanted || before == 0;
    (holds ? inside : outside) = own;
    return holds;
  };
  const int asked = std::min(count, size) + kSpares;
  while (true) {
    const std::vector<Scored> found = fastest(kernels, weights, noise, outside, asked);
    std::vector<Scored> kept;
    for (Scored entry : found) {
      if (std::ssize(kept) < count && is_inside(entry.token)) kept.push_back(entry);
    }
    if (std::ssize(kept) == count || std::ssize(found) < asked) return kept;
  }
}

std::vector<Scored> gumbel_max(const Kernels& kernels, const Softmax& weights,
                               const SamplingFilters& filters, const Noise& noise, int count) {
  std::vector<Scored> ranked;
  if (filters.top_k > 0 || (filters.min_p > 0 && filters.top_p < 1)) {
    Leaders leaders(count, 0.f);
    for (Scored entry : survivors(kernels, weights, filters)) {
      enter(leaders, noise, entry.token, entry.score);
    }
    ranked = leaders.ranked();
  } else if (filters.top_p < 1) {
    ranked = fastest_in_nucleus(kernels, weights, filters.top_p, noise, count);
  } else {
    const Scored cutoff{INT32_MAX, filters.min_p > 0 ? filters.min_p : 0.f};
    ranked = fastest(kernels, weights, noise, cutoff, count);
  }
  const double speeds = mass_of(ranked);
  for (Scored& entry : ranked) entry.score = static_cast<float>(entry.score / speeds);
  return ranked;
}

}  // namespace

std::vector<Scored> sample(Device& device, std::span<const float> logits, const LogitEdits& edits,
                           const SamplingFilters& filters, uint64_t seed, uint64_t position,
                           int count) {
  check(count >= 1, "ask for at least one token");
  logits = edited(logits, edits);
  if (filters.temperature > 0) {
    const Softmax weights(device, logits, filters.temperature);
    if (!std::isfinite(weights.peak)) return {};
    return gumbel_max(device.kernels, weights, filters, Noise(seed, position), count);
  }
  std::vector<Scored> ranked = best(device.kernels, logits, count, kBanned);
  if (count > 1) {
    const Softmax weights(device, logits, 1);
    for (Scored& entry : ranked) entry.score = weights.values[entry.token] / weights.total;
  }
  return ranked;
}

void probabilities(Device& device, std::span<const float> logits, const LogitEdits& edits,
                   const SamplingFilters& filters, float* out) {
  logits = edited(logits, edits);
  std::fill_n(out, logits.size(), 0.f);
  if (!(filters.temperature > 0)) {
    for (Scored entry : best(device.kernels, logits, 1, kBanned)) out[entry.token] = 1;
    return;
  }
  const Softmax weights(device, logits, filters.temperature);
  if (!std::isfinite(weights.peak)) return;
  if (truncates(filters)) {
    const std::vector<Scored> kept = survivors(device.kernels, weights, filters);
    const double mass = mass_of(kept);
    for (Scored entry : kept) out[entry.token] = static_cast<float>(entry.score / mass);
  } else {
    for (float weight : weights.values) *out++ = weight / weights.total;
  }
}

TokenLogprobs logprobs(Device& device, std::span<const float> logits, int token, int count) {
  check(token >= 0 && token < std::ssize(logits), "a token id lies outside the vocabulary");
  const Softmax weights(device, logits, 1);
  auto logprob = [&](float logit) { return logit - weights.peak - std::log(weights.total); };
  TokenLogprobs result{logprob(logits[token]), 1, {}};
  scan(
      device.kernels, logits, [&] { return std::nextafter(logits[token], kBanned); },
      [&](int other) { result.rank += better({other, logits[other]}, {token, logits[token]}); });
  if (count > 0) result.top = best(device.kernels, logits, count, kBanned);
  for (Scored& entry : result.top) entry.score = logprob(entry.score);
  return result;
}

}  // namespace forerun
