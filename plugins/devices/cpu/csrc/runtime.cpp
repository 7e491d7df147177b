// The thread pool, and the replay of recorded calls.
//
// A decode step has over a hundred parallel sections of a few microseconds each, on cores that the
// API server also wants. So a section never waits for a helper that has not turned up: helpers
// join while it is open, and whoever is there takes the others' tasks. A helper can also lead a
// replay, while the caller does the engine's Python and then comes to help.
#include "runtime.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace cairn {
namespace {

// Longer than the Python between two steps, so that helpers sleep only when the engine is idle.
constexpr auto kPatience = std::chrono::milliseconds(2);

CAIRN_INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for a few microseconds, and then offers the core to anything else that could use it.
template <class Condition>
bool spin_briefly(Condition done) {
  for (int spin = 0; spin < 256; ++spin) {
    if (done()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

struct Call {
  void (*kernel)(const void*);
  const void* arguments;
};

void replay(const Call* calls, i64 count) {
  for (const Call* call = calls; call < calls + count; ++call) call->kernel(call->arguments);
}

// A helper's share of each section. Any other thread has the first.
thread_local int own_share = 0;

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; ++id) helpers_.emplace_back([this, id] { help(id); });
  }

  ~Pool() {
    join();
    stopping_ = true;
    announce();
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(i64 count, void (*task)(const void*, i64), const void* context) {
    const std::lock_guard<std::mutex> one_caller(caller_);
    if (own_share == 0) keep_helpers_off_this_core();
    task_ = task;
    context_ = context;
    const i64 threads = shares_.size();
    for (i64 id = 0; id < threads; ++id) {
      shares_[id].next.store(count * id / threads, std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / threads;
    }
    door_.store(kOpen, std::memory_order_release);
    announce();
    work();
    door_.fetch_and(~kOpen);
    while (!spin_briefly([this] { return door_.load(std::memory_order_acquire) == 0; })) {
    }
  }

  void offer(const Call* calls, i64 count) {
    keep_helpers_off_this_core();
    calls_ = calls, call_count_ = count;
    replay_ = kOffered;
    announce();
  }

  // Helps with the replay that was offered, until it is done.
  void join() {
    lead_if_offered();
    for (unsigned seen = section_ - 1; replay_ != kNone;) {
      if (!spin_briefly([&] { return section_ != seen || replay_ == kNone; })) continue;
      seen = section_;
      enter();
    }
  }

 private:
  enum Replay { kNone, kOffered, kLed };

  struct alignas(64) Share {
    std::atomic<i64> next;
    i64 end;
  };

  // The door holds this bit, and the number of helpers inside.
  static constexpr int kOpen = 1 << 30;

  // Linux may wake a helper on its waker's core, above all in a virtual machine, and leave the two
  // to take turns there for seconds while another core idles.
  void keep_helpers_off_this_core() {
    const int core = sched_getcpu();
    if (core == callers_core_ || core < 0) return;
    callers_core_ = core;
    cpu_set_t others;
    if (sched_getaffinity(0, sizeof others, &others) != 0 || CPU_COUNT(&others) < 2) return;
    CPU_CLR(core, &others);
    for (std::thread& helper : helpers_)
      pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
  }

  void announce() {
    ++section_;
    if (sleepers_ > 0) {
      const std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
  }

  void work() {
    const size_t id = own_share;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(id + turn) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const i64 index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) task_(context_, index);
      }
    }
  }

  void help(int id) {
    own_share = id;
    for (unsigned seen = 0;;) {
      await_section_after(seen);
      seen = section_;
      if (stopping_) return;
      lead_if_offered();
      enter();
    }
  }

  void lead_if_offered() {
    Replay offered = kOffered;
    if (replay_ != offered || !replay_.compare_exchange_strong(offered, kLed)) return;
    replay(calls_, call_count_);
    replay_ = kNone;
  }

  void enter() {
    int door = door_.load();
    while ((door & kOpen) && !door_.compare_exchange_weak(door, door + 1)) {
    }
    if (door & kOpen) {
      work();
      --door_;
    }
  }

  void await_section_after(unsigned seen) {
    const auto announced = [&] { return section_ != seen; };
    const auto bedtime = std::chrono::steady_clock::now() + kPatience;
    while (std::chrono::steady_clock::now() < bedtime)
      if (spin_briefly(announced)) return;
    std::unique_lock<std::mutex> lock(bed_);
    ++sleepers_;
    alarm_.wait(lock, announced);
    --sleepers_;
  }

  alignas(64) std::atomic<unsigned> section_{0};
  std::atomic<int> door_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<Replay> replay_{kNone};
  void (*task_)(const void*, i64) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  const Call* calls_ = nullptr;
  i64 call_count_ = 0;
  int callers_core_ = -1;
  std::mutex caller_, bed_;
  std::condition_variable alarm_;
};

// Never destroyed at exit, when another thread could still be inside a kernel.
Pool* pool = nullptr;

// A forked child has none of the helpers, so it works alone until it asks for threads.
const int forgets_pool_on_fork = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });

}  // namespace

void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) {
  if (pool && count > 1) return pool->run(count, task, context);
  for (i64 index = 0; index < count; ++index) task(context, index);
}

CAIRN_EXPORT const i64 cairn_lanes = kLanes;

CAIRN_EXPORT void cairn_set_threads(int threads) {
  delete pool;
  pool = threads > 1 ? new Pool(threads) : nullptr;
}

CAIRN_EXPORT void cairn_join() {
  if (pool) pool->join();
}

// If it may work `aside`, cairn_join must come before any other call.
CAIRN_EXPORT void cairn_replay(const void* calls, i64 count, i64 aside) {
  aside && pool ? pool->offer((const Call*)calls, count) : replay((const Call*)calls, count);
}

}  // namespace cairn
