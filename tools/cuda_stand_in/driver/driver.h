// What the functions of the driver API share. Where NVIDIA's manual allows several behaviours, the stand-in takes the
// one that is hardest on its caller.
#pragma once

#include <deque>
#include <optional>

#include "../ptx/ptx.h"

#define API extern "C" __attribute__((visibility("default"))) int

namespace driver {

// From CUresult.
// clang-format off
#define STATUSES(X) \
  X(INVALID_VALUE, 1) \
  X(OUT_OF_MEMORY, 2) \
  X(NOT_INITIALIZED, 3) \
  X(NO_DEVICE, 100) \
  X(INVALID_DEVICE, 101) \
  X(INVALID_CONTEXT, 201) \
  X(INVALID_PTX, 218) \
  X(INVALID_HANDLE, 400) \
  X(ILLEGAL_STATE, 401) \
  X(NOT_FOUND, 500) \
  X(NOT_READY, 600) \
  X(ILLEGAL_ADDRESS, 700) \
  X(ILLEGAL_INSTRUCTION, 715) \
  X(MISALIGNED_ADDRESS, 716) \
  X(NOT_SUPPORTED, 801) \
  X(STREAM_CAPTURE_UNSUPPORTED, 900) \
  X(STREAM_CAPTURE_INVALIDATED, 901) \
  X(STREAM_CAPTURE_ISOLATION, 905) \
  X(STREAM_CAPTURE_IMPLICIT, 906) \
  X(CAPTURED_EVENT, 907)
// clang-format on

enum Status {
  SUCCESS = 0,
#define ENUMERATOR(name, number) name = number,
  STATUSES(ENUMERATOR)
#undef ENUMERATOR
};

// Thrown inside a call, which then returns the status.
struct Error {
  Status status;
  std::string reason;
};

void require(bool condition, Status status, const char* reason);

using Work = std::function<void()>;
struct Context;

struct Graph {
  Context* context;
  std::vector<Work> nodes;
};

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
  Graph graph;
  CaptureMode mode;
  long thread;
  bool is_invalidated = false;
};

// Work runs as late as it may: only when the host waits for it, or for something that was ordered after it.
struct Stream {
  Context* context;
  int number;
  // Whether it takes turns with the default stream.
  bool is_blocking;
  std::deque<Work> queue;
  u64 finished = 0;
  std::optional<Capture> capture;

  u64 submitted() const { return finished + queue.size(); }
  void submit(Work work);
  void run_until(u64 count);
};

// A card, and its primary context.
struct Context {
  int ordinal, architecture;
  bool has_pools;
  // The first is the default stream.
  std::deque<Stream> streams;
  size_t allocated_bytes = 0;
  // After a kernel's fault, every call fails with this.
  Status failure = SUCCESS;

  size_t max_shared_bytes() const;
};

std::deque<Context>& contexts();
Context& context_of(int ordinal);
// The thread's current context, which has to exist and to be sound.
Context& current_context();
// A stream of the current context. The handles 0 and 1 stand for its default stream.
Stream& stream_of(Stream* handle);

// For a call that the manual forbids while a stream is being captured, unless the thread's mode is relaxed.
void refuse_during_capture();

// The live allocation around an address, or an empty region.
ptx::Region find_region(const Context& context, u64 address);

// Adds to the current call's line in the log.
void note(const std::string& key, const std::string& value);
void note(const std::string& key, u64 value);

int call(const char* name, const Work& body);
// The body of a function of the API. It runs under the one lock, is logged, and returns the status of what it throws.
#define CALL(...) return driver::call(__func__, [&] __VA_ARGS__)

}  // namespace driver
