// The threads of one call, and the means to stop them when the user presses Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace fastfuzzy {

struct Interrupted {};

class Team {
 public:
  const int threads;

  // Only the calling thread asks `should_stop`, and at most 20 times a second.
  Team(int thread_count, bool (*should_stop)())
      : threads(thread_count), should_stop_(should_stop) {}

  // Long loops call this now and then. It throws Interrupted.
  void check() {
    if (is_caller() && !stopped_) {
      const Clock::time_point now = Clock::now();
      if (next_question_ == Clock::time_point{}) next_question_ = now + kPatience;
      if (now >= next_question_) {
        stopped_ = should_stop_();
        next_question_ = now + kPatience;
        has_asked_ = true;
      }
    }
    if (stopped_) throw Interrupted{};
  }

  // In a long call the caller must stay alert after its own share is done.
  void wait_until_zero(const std::atomic<int>& working) {
    while (is_caller() && has_asked_ && working) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      check();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPatience{50};

  bool is_caller() const { return std::this_thread::get_id() == caller_; }

  bool (*should_stop_)();
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> stopped_ = false;
  Clock::time_point next_question_{};
  bool has_asked_ = false;
};

}  // namespace fastfuzzy
