// Prints this machine's rate of memory reads (bytes/s), and of arithmetic (operations/s) on
// floats and on int8. Without AVX-512's byte products, int8 counts as twice as fast as fp32.
// usage: machine THREADS BYTES. Build it with -march=native.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));

volatile float sink;

// The shortest of several runs of work(thread) on all threads: noise only ever slows one down.
template <class Work>
double best_seconds(int threads, int runs, Work work) {
  double best = 1e9;
  while (runs--) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int id = 0; id < threads; ++id) running.emplace_back(work, id);
    for (std::thread& thread : running) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::min(best, took.count());
  }
  return best;
}

// A second's multiplications and additions, by a step that makes so many products in each lane.
template <class Step>
double operations(int threads, int products, Step step) {
  constexpr int kChains = 14;
  constexpr long kRounds = 20'000'000;
  const double seconds = best_seconds(threads, 15, [step](int) {
    Vector chains[kChains];
    for (Vector& chain : chains) chain = Vector{} + sink;
    const Vector x = Vector{} + (sink * 0 + 0.5f);
    for (long round = 0; round < kRounds; ++round)
#pragma GCC unroll 14
      for (Vector& chain : chains) chain = step(chain, x);
    for (const Vector& chain : chains)
      for (int lane = 0; lane < kBytes / 4; ++lane) sink = chain[lane];
  });
  return 2.0 * products * kBytes / 4 * kChains * kRounds * threads / seconds;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  // Several streams at once, because one does not keep a core's prefetchers busy.
  constexpr int kStreams = 4, kPasses = 8;
  const long stream = std::atol(arguments[2]) / threads / kStreams / kBytes;
  const long bytes = stream * kStreams * threads * kBytes;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 0x3f, bytes);
  const double reading = best_seconds(threads, 15, [&](int id) {
    const Vector* mine = (const Vector*)memory + id * kStreams * stream;
    Vector sums[kStreams] = {};
    for (int pass = 0; pass < kPasses; ++pass)
      for (long at = 0; at < stream; ++at)
        for (int s = 0; s < kStreams; ++s) sums[s] += mine[s * stream + at];
    for (const Vector& sum : sums)
      for (int lane = 0; lane < kBytes / 4; ++lane) sink = sum[lane];
  });

  const double fp32 = operations(threads, 1, [](Vector sum, Vector x) { return sum * x + x; });
  double floats = fp32, integers = 2 * fp32;
#if defined(__AVX512BF16__)
  floats = std::max(fp32, operations(threads, 2, [](Vector sum, Vector x) {
    asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x));
    return sum;
  }));
#endif
#if defined(__AVX512VNNI__)
  integers = operations(threads, 4, [](Vector sum, Vector x) {
    asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));
    return sum;
  });
#endif
  std::printf("%g %g %g\n", bytes * kPasses / reading, floats, integers);
}
