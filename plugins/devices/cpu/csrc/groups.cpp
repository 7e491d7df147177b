// Packing weights in groups, and the entry to their products.
#include "groups.h"

namespace cairn {
namespace {

// The plain tensors are [matrices][rows][...], with codes and zero points that are unsigned.
struct PackGroups {
  const std::uint8_t* codes;
  const void* scales;  // Floats, or the exponents of kUint8.
  const std::uint8_t* zeros;
  Grouping grouping;
  char* packed;  // Zeroed.
  i64 matrices, rows, width;
};

// For `count` rows, whose entries start `at` and are `stride` apart.
void pack_header(const PackGroups& a, i64 at, i64 stride, i64 count, char* header) {
  const Grouping& g = a.grouping;
  const int middle = g.codes == Codes::kBytes ? 128 : 8;
  for (i64 row = 0; row < count && g.has_zeros; ++row)
    header[g.scale_bytes() + row] = a.zeros[at + row * stride] - middle;
  if (g.scale_type == Type::kUint8) {
    for (i64 row = 0; row < count; ++row) header[row] = ((const char*)a.scales)[at + row * stride];
    return;
  }
  float scales[kPanel] = {};
  for (i64 row = 0; row < count; ++row) scales[row] = ((const float*)a.scales)[at + row * stride];
  with_type(g.scale_type, [&](auto element) {
    for (int row = 0; row < kPanel; row += kLanes)
      store((decltype(element)*)header + row, load(scales + row));
  });
}

// Four nibbles, each in a byte of its own.
constexpr std::uint32_t spaced(std::uint32_t nibbles) {
  const std::uint32_t pairs = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

void pack_groups(const PackGroups& a) {
  const Grouping& g = a.grouping;
  const i64 panels = round_up(a.rows, kGroup) / kPanel, groups = divide_up(a.width, g.size);
  const i64 row_bytes = g.bytes_of(a.width), group_bytes = g.bytes_of(g.size);
  // Integers become signed, unless int8 inputs are to take that side of the instruction.
  const std::uint32_t flip = g.codes == Codes::kBytes     ? 0x80808080
                             : g.codes == Codes::kNibbles ? 0x88888888
                                                          : 0;
  parallel_for(a.matrices * panels, [&](i64 panel) {
    const i64 start = panel % panels * kPanel, first = panel / panels * a.rows + start;
    const i64 count = std::min<i64>(kPanel, a.rows - start);
    char* to = a.packed + panel * g.panel_bytes(a.width);
    for (i64 group = 0; group < groups && count > 0; ++group) {
      pack_header(a, first * groups + group, groups, count, to);
      to += g.header_bytes();
      const i64 end = std::min(row_bytes, (group + 1) * group_bytes);
      for (i64 byte = group * group_bytes; byte < end; byte += 4, to += 4 * kPanel)
        for (i64 row = 0; row < count; ++row) {
          const std::uint8_t* from = a.codes + (first + row) * row_bytes + byte;
          std::uint32_t word = 0;
          if (end - byte >= 4)
            word = read<std::uint32_t>(from);
          else
            std::memcpy(&word, from, end - byte);
          word ^= flip;
          if (g.codes == Codes::kNibblesForInt8)
            word = spaced(word & 0xffff) | spaced(word >> 16) << 4;
          std::memcpy(to + 4 * row, &word, 4);
        }
    }
  });
}

void group_product(const GroupProduct& a) {
  const auto multiply =
      a.grouping.codes == Codes::kNibblesForInt8 ? multiply_by_int8 : multiply_by_floats;
  const Part all{0, a.rows, 0, 0};
  if (!a.counts) return multiply(a, &all, 1);
  const std::vector<Part> parts = counted_parts(a.product, a.counts, a.matrices, a.rows);
  multiply(a, parts.data(), parts.size());
}

}  // namespace

CAIRN_KERNEL(pack_groups, PackGroups)
CAIRN_KERNEL(group_product, GroupProduct)

}  // namespace cairn
