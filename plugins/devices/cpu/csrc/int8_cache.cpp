// Rounding keys, values and latents into an int8 cache. The kernels of attention read them.
#include "codes.h"
#include "pages.h"

namespace cairn {
namespace {

// A 127th of the largest magnitude. It is NaN if any number is, so that the fault is not hidden.
template <class T>
float scale_of(const T* x, i64 count) {
  Floats peak = {}, poison = {};
  for (i64 at = 0; at < count; at += kLanes) {
    const Floats some = load(x + at, count - at);
    peak = larger(larger(some, -some), peak);
    poison = some == some ? poison : some;
  }
  return max_of(peak) / 127 + sum_of(poison);
}

// Stores the nearest codes to `steps(x, at)`, `stride` apart.
template <class T, class Steps>
void encode(const T* x, i64 count, Code* to, i64 stride, Steps steps) {
  for (i64 at = 0; at < count; at += kLanes) {
    Floats exact = steps(load(x + at, count - at), at);
    exact = exact == exact ? -larger(-larger(exact, splat(-128)), splat(-127)) : Floats{};
    // The sum has no bits left for a fraction, so it rounds to the nearest, and ties to even.
    const Ints codes = __builtin_convertvector((exact + 0x1.8p23f) - 0x1.8p23f, Ints);
    for (i64 lane = 0; lane < std::min<i64>(kLanes, count - at); ++lane)
      to[(at + lane) * stride].steps = codes[lane];
  }
}

struct Int8CacheWrite {
  Pages pages;
  HeadScales key_scales, value_scales;
  Heads key, value;
  const std::int32_t* slots;
  i64 tokens, blocks;
};

template <class T>
void write_head(const T* x, i64 width, const HeadScales& scales, i64 slot, i64 head, Code* to,
                i64 stride) {
  if (scales.by_channel) {
    encode(x, width, to, stride, [&](Floats some, i64 at) {
      const i64 channel = head * width + at;
      return some / load(scales.by_channel + channel) + scales.offsets_at(channel);
    });
    return;
  }
  const float scale = scale_of(x, width);
  scales.by_token[slot / kBlock * scales.block_stride + head * kBlock + slot % kBlock] = scale;
  encode(x, width, to, stride, [&](Floats some, i64) { return some / scale; });
}

void int8_cache_write(const Int8CacheWrite& a) {
  const Pages& pages = a.pages;
  with_type(pages.type, [&](auto element) {
    using T = decltype(element);
    parallel_rows(a.tokens, 4 * pages.heads * pages.key_width, [&](i64 token) {
      const i64 slot = a.slots[token], block = slot / kBlock, offset = slot % kBlock;
      if (slot < 0 || block >= a.blocks) return;
      Code* const keys = (Code*)pages.keys + block * pages.key_block_stride;
      Code* const values = (Code*)pages.values + block * pages.value_block_stride;
      for (i64 head = 0; head < pages.heads; ++head) {
        write_head(a.key.at<T>(token, head), pages.key_width, a.key_scales, slot, head,
                   keys + head * pages.key_width * kBlock + offset, kBlock);
        write_head(a.value.at<T>(token, head), pages.value_width, a.value_scales, slot, head,
                   values + (head * kBlock + offset) * pages.value_width, 1);
      }
    });
  });
}

struct Int8StoreEntries {
  Heads keys, values;  // Here by block and entry.
  EntryForm form;
  i64 blocks, per_block, rate;
  const float* calibrated;  // Null, or the scale of every tile.
  Heads x, rotary;
  const std::int32_t* slots;
  Type type;
  i64 tokens;
};

template <class T>
void store_entry(const Int8StoreEntries& a, i64 token, i64 block, i64 entry) {
  const EntryForm& form = a.form;
  Code* const codes = a.keys.at<Code>(block, entry);
  for (i64 tile = 0, size = form.width / form.tiles; tile < form.tiles; ++tile) {
    const T* x = a.x.at<T>(token, 0) + tile * size;
    const float scale = a.calibrated ? *a.calibrated : scale_of(x, size);
    encode(x, size, codes + tile * size, 1, [&](Floats some, i64) { return some / scale; });
    if (form.layout == EntryForm::kPacked) {
      std::memcpy(codes + form.scales_offset<T>() + 4 * tile, &scale, 4);
    } else {
      const std::uint16_t bits = to_half(splat(scale))[0];
      std::memcpy(a.values.at<Code>(block, entry), &bits, 2);
    }
  }
  if (form.turned)
    std::memcpy(codes + form.width, a.rotary.at<T>(token, 0), form.turned * sizeof(T));
}

void int8_store_entries(const Int8StoreEntries& a) {
  with_type(a.type, [&](auto element) {
    parallel_rows(a.tokens, 2 * a.form.width, [&](i64 token) {
      const i64 slot = a.slots[token], place = slot / a.rate;
      if (slot < 0 || slot % a.rate != a.rate - 1 || place >= a.blocks * a.per_block) return;
      store_entry<decltype(element)>(a, token, place / a.per_block, place % a.per_block);
    });
  });
}

}  // namespace

CAIRN_KERNEL(int8_cache_write, Int8CacheWrite)
CAIRN_KERNEL(int8_store_entries, Int8StoreEntries)

}  // namespace cairn
