// A gathered cache: [block][entry][width], with an entry for every `rate` tokens.
#pragma once

#include "codes.h"

namespace cairn {

struct Entries {
  void* data;
  i64 block_stride, entry_stride, per_block, rate, width;
  BlockTable blocks;
  const std::int32_t *rows, *seen;  // By token.

  // How many entries a token may see.
  i64 visible(i64 token) const {
    return std::clamp<i64>(seen[token] / rate, 0, blocks.columns * per_block);
  }

  template <class T>
  T* in_block(i64 block, i64 place) const {
    return (T*)data + block * block_stride + place * entry_stride;
  }

  // An entry of a token's request. Dividing 64-bit numbers is slow on older processors.
  template <class T>
  const T* at(i64 token, std::uint32_t number) const {
    const std::uint32_t each = per_block;
    return in_block<T>(blocks.at(bounded(rows[token], blocks.rows), number / each), number % each);
  }
};

// Both planes of such a cache, in floats or in int8. The model's type is T.
struct EntryCache {
  Entries keys, values;
  EntryForm form;

  struct Place {
    const EntryForm* form;
    const char *own, *beside;
  };

  template <class T>
  Place at(i64 token, std::uint32_t number) const {
    if (form.layout == EntryForm::kFloats)
      return {&form, (const char*)keys.at<T>(token, number),
              form.turned ? (const char*)values.at<T>(token, number) : nullptr};
    return {&form, keys.at<char>(token, number),
            form.layout == EntryForm::kApart ? values.at<char>(token, number) : nullptr};
  }
};

}  // namespace cairn
