// The walk over a packed matrix that all its formats share.
//
// A Format has:
//   Note                     what `pack_row` learns of a row, for the finisher
//   depth, panel_bytes       the words of a packed row of inputs, and a panel's size
//   pack_row(x, place)       puts a row of inputs into its tile
//   multiply<Rows, Panels>   sums[Panels][Rows][kPanel], for a tile and panels `stride` bytes apart
//   turns                    how often `multiply` fetches ahead
//   announce(column)         starts fetching what a panel's finisher will read
//   finisher(column, left)   a function of those columns' sums and a Note, for the results
//   kRows, unpacked(panel)   as in AsStored
#pragma once

#include "products.h"

namespace cairn {

// The rows that pass over a panel while it is in cache should themselves stay in L2.
constexpr i64 kRowBlockBytes = 256 << 10;

// Weights that will be needed soon, of which each turn asks for `lines` cache lines.
struct Ahead {
  const char* next;
  i64 lines;

  CAIRN_INLINE void fetch() {
    for (i64 line = 0; line < lines; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// For a Format whose tiles read a panel as it is stored.
struct AsStored {
  static constexpr int kRows = kTileRows;  // The most in a tile.

  // What `multiply` gets for one panel and several rows. It lasts until the thread's next panel.
  static const char* unpacked(const char* panel) { return panel; }
};

// Whether enough rows meet each panel to repay unpacking it first.
inline bool has_many_rows(const Part* parts, i64 count) {
  i64 spare = 0;
  for (const Part* part = parts; part < parts + count; ++part) spare += part->rows - 12;
  return spare >= 0;
}

// A row of a tile of `height` rows, and the matrix of the stack that it meets.
struct Place {
  float* tile;
  i64 row, height, matrix;

  // Where a word of the row lies, if the tile is [word / Run][row][Run].
  template <int Run>
  float* at(i64 word) const {
    return tile + (word / Run * height + row) * Run + word % Run;
  }
};

// The `multiply` of a format that has one Element for each word of x, and one sum over all of k.
// x is [k / kLanes][Rows][kLanes].
template <int Rows, int Panels, class Format, class W = typename Format::Element>
__attribute__((noinline)) void multiply_whole(const float* x, const W* w, i64 stride, i64 depth,
                                              Ahead ahead, float* sums) {
  stride /= sizeof(W);
  Floats sum[Panels][Rows][2] = {};
  for (const W* end = w + depth * kPanel; w < end; w += kLanes * kPanel, x += Rows * kLanes) {
    ahead.fetch();
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) {
      // Or the compiler keeps a word of weights for the next k, and runs out of registers.
      asm("" : "+r"(w));
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) {
        const Floats low = Format::weights_at(w + panel * stride, k, 0);
        const Floats high = Format::weights_at(w + panel * stride, k, 1);
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          const Spread input = spread(x + row * kLanes, k);
          sum[panel][row][0] = Format::add_product(input, low, sum[panel][row][0]);
          sum[panel][row][1] = Format::add_product(input, high, sum[panel][row][1]);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int part = 0; part < Panels * Rows * 2; ++part)
    store(sums + part * kLanes, sum[part / 2 / Rows][part / 2 % Rows][part % 2]);
}

// A part's rows are cut into tiles of nearly equal height, so that none is left with one or two.
struct Job : Part {
  i64 tiles, blocks;
  i64 first_row, first_tile, first_task;  // Counted over all jobs.

  i64 start(i64 tile) const { return rows * tile / tiles; }
  i64 height(i64 tile) const { return start(tile + 1) - start(tile); }
};

template <class Format>
class Multiplier {
 public:
  Multiplier(const Product& a, const Format& format, const Part* parts, i64 count)
      : a_(a),
        format_(format),
        depth_(format.depth),
        panels_(round_up(a.columns, kGroup) / kPanel),
        jobs_(planned()) {
    const i64 tiles_per_block = std::max<i64>(8, kRowBlockBytes / (4 * kRows * depth_));
    i64 rows = 0;
    jobs_.clear();
    for (const Part* part = parts; part < parts + count; ++part) {
      if (part->rows == 0) continue;
      const i64 tiles = divide_up(part->rows, kRows), blocks = divide_up(tiles, tiles_per_block);
      jobs_.push_back({*part, tiles, blocks, rows, tiles_, tasks_});
      rows += part->rows;
      tiles_ += tiles;
      tasks_ += part->rows == 1 ? panels_ / kStreams : blocks * divide_up(a.columns, kPanel);
    }
    static thread_local Scratch scratch;
    packed_ = scratch.reserve(rows * depth_);
    static thread_local std::vector<Note> notes;
    notes.resize(rows);
    notes_ = notes.data();
  }

  void run() const {
    parallel_rows(tiles_, kRows * depth_, [&](i64 tile) {
      const Job& job = job_of(tile, &Job::first_tile);
      pack_tile(job, tile - job.first_tile);
    });
    parallel_for(tasks_, [&](i64 task) {
      const Job& job = job_of(task, &Job::first_task);
      if (job.rows == 1)
        multiply_one(job, task - job.first_task);
      else
        multiply_many(job, task - job.first_task);
    });
  }

 private:
  using Note = typename Format::Note;

  static constexpr int kRows = Format::kRows, kStreams = std::min(kGroup / kPanel, 4);

  static std::vector<Job>& planned() {
    static thread_local std::vector<Job> jobs;
    return jobs;
  }

  const Job& job_of(i64 index, i64 Job::* first) const {
    return *std::partition_point(jobs_.rbegin(), jobs_.rend(),
                                 [&](const Job& job) { return job.*first > index; });
  }

  const char* panel_of(const Job& job, i64 panel) const {
    return (const char*)a_.weight + (job.matrix * panels_ + panel) * format_.panel_bytes;
  }

  float* inputs_of(const Job& job, i64 row) const {
    return packed_ + (job.first_row + row) * depth_;
  }

  void pack_tile(const Job& job, i64 tile) const {
    const i64 first = job.start(tile), height = job.height(tile);
    with_type(a_.x_type, [&](auto element) {
      for (i64 row = 0; row < height; ++row) {
        const auto* x = (const decltype(element)*)a_.x + job.x_offset + (first + row) * a_.x_stride;
        notes_[job.first_row + first + row] =
            format_.pack_row(x, Place{inputs_of(job, first), row, height, job.matrix});
      }
    });
  }

  void store_tile(const Job& job, const float* sums, i64 first, i64 height, i64 column) const {
    const Note* notes = notes_ + job.first_row + first;
    for (i64 at = column; at < std::min(a_.columns, column + kPanel); at += kLanes) {
      const i64 left = a_.columns - at;
      const auto finished = format_.finisher(job.matrix * a_.columns + at, left);
      Floats bias = {};
      if (a_.bias)
        with_type(a_.x_type, [&](auto e) { bias = load((const decltype(e)*)a_.bias + at, left); });
      with_type(a_.out_type, [&](auto element) {
        auto* out = (decltype(element)*)a_.out + job.out_offset + first * a_.out_stride + at;
        const i64 stride = a_.out_stride;
        const auto result = [&](i64 row) {
          return finished(load(sums + row * kPanel + at - column), notes[row]) + bias;
        };
        // Two loops, since the call in a partial store would push the constants out of registers.
        if (left >= kLanes)
          for (i64 row = 0; row < height; ++row) store(out + row * stride, result(row));
        else
          for (i64 row = 0; row < height; ++row) store(out + row * stride, result(row), left);
      });
    }
  }

  // For one row, which only waits for memory. A task reads several distant panels at once,
  // and the next task goes on where each ended: the hardware prefetches such streams best.
  void multiply_one(const Job& job, i64 task) const {
    const i64 apart = panels_ / kStreams;
    for (int stream = 0; stream < kStreams; ++stream)
      format_.announce(job.matrix * a_.columns + (task + stream * apart) * kPanel);
    alignas(64) float sums[kStreams][kPanel];
    format_.template multiply<1, kStreams>(inputs_of(job, 0), panel_of(job, task),
                                           apart * format_.panel_bytes, Ahead{}, sums[0]);
    for (int stream = 0; stream < kStreams; ++stream)
      store_tile(job, sums[stream], 0, 1, (task + stream * apart) * kPanel);
  }

  // For more rows. A task passes a block of them over one panel, and meanwhile fetches the next.
  void multiply_many(const Job& job, i64 task) const {
    const i64 panels = divide_up(a_.columns, kPanel), block = task / panels, panel = task % panels;
    const i64 last_tile = job.tiles * (block + 1) / job.blocks, turns = format_.turns;
    const char* weights = format_.unpacked(panel_of(job, panel));
    format_.announce(job.matrix * a_.columns + panel * kPanel);
    const char* next = panel_of(job, panel + 1);
    i64 lines_left = format_.panel_bytes / 64;
    for (i64 tile = job.tiles * block / job.blocks; tile < last_tile; ++tile) {
      const i64 first = job.start(tile), height = job.height(tile);
      const Ahead ahead{next, divide_up(std::max<i64>(0, lines_left), (last_tile - tile) * turns)};
      next += ahead.lines * turns * 64;
      lines_left -= ahead.lines * turns;
      alignas(64) float sums[kRows * kPanel];
      with_count<kRows>(height, [&](auto rows) {
        format_.template multiply<rows, 1>(inputs_of(job, first), weights, 0, ahead, sums);
      });
      store_tile(job, sums, first, height, panel * kPanel);
    }
  }

  const Product& a_;
  const Format format_;
  const i64 depth_, panels_;
  std::vector<Job>& jobs_;
  i64 tiles_ = 0, tasks_ = 0;
  float* packed_;
  Note* notes_;
};

}  // namespace cairn
