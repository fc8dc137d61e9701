// A team of threads that share one range of work with their caller.
//
// A decode step makes hundreds of calls of tens of microseconds each, about what it costs to wake a
// sleeping thread. So helpers spin between calls, and sleep only once the calls stop.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace specjax {

class Team {
 public:
  explicit Team(int size) : size_(size) {
    for (int i = 1; i < size; ++i) std::thread([this] { help(); }).detach();
  }

  int size() const { return size_; }

  // Calls body(begin, end) on ranges that cover [0, count) once, and returns when all are done.
  template <class Body>
  void share(int64_t count, Body body) {
    std::unique_lock<std::mutex> turn(caller_, std::try_to_lock);
    if (!turn || count <= 1 || size_ == 1) return body(0, count);
    body_ = &body;
    call_ = [](void* self, int64_t begin, int64_t end) { (*static_cast<Body*>(self))(begin, end); };
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work();
    for (int spins = 1; unfinished_ > 0; ++spins) relax(spins);
  }

 private:
  static constexpr std::chrono::microseconds kSpin{2000};

  // Yields now and then, in case the thread we wait for needs this core.
  static void relax(int spins) {
    if (spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  // Claims shrink as the work runs out: long runs stream well, and short ones end together.
  // A claim keeps `unfinished_` above zero, so the job's fields are read only while they hold still.
  void work() {
    for (int64_t left = unclaimed_; left > 0;) {
      const int64_t claim = std::max<int64_t>(1, left / (2 * size_));
      if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
      call_(body_, count_ - left, count_ - left + claim);
      unfinished_ -= claim;
      left = unclaimed_;
    }
  }

  void help() {
    for (;; work()) {
      const auto bedtime = std::chrono::steady_clock::now() + kSpin;
      for (int spins = 1; unclaimed_ == 0; ++spins) {
        relax(spins);
        if (spins % 64 != 0 || std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [this] { return unclaimed_ > 0; });
        --sleepers_;
        break;
      }
    }
  }

  const int size_;
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  void* body_ = nullptr;
  void (*call_)(void*, int64_t, int64_t) = nullptr;
  int64_t count_ = 0;
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

}  // namespace specjax
