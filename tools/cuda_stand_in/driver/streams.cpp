// Streams, events, and capturing a stream in a graph.
#include <unistd.h>

#include <chrono>
#include <cstdio>

#include "driver.h"

namespace driver {

static thread_local CaptureMode thread_capture_mode = GLOBAL;

using Clock = std::chrono::steady_clock;

struct Event {
  Context* context;
  bool is_timed;
  // Where it was last recorded, if anywhere.
  Stream* stream = nullptr;
  u64 count = 0;
  bool is_captured = false;
  std::shared_ptr<Clock::time_point> time;

  bool is_done() const { return !stream || stream->finished >= count; }
};

[[noreturn]] static void invalidate(Stream& stream, Status status, const char* reason) {
  stream.capture->is_invalidated = true;
  throw Error{status, reason};
}

void refuse_during_capture() {
  if (thread_capture_mode == RELAXED) return;
  for (Context& context : contexts())
    for (Stream& stream : context.streams) {
      if (!stream.capture || stream.capture->mode == RELAXED) continue;
      if (stream.capture->thread == gettid() || (stream.capture->mode == GLOBAL && thread_capture_mode == GLOBAL))
        invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "this call is forbidden during a capture");
    }
}

Stream& stream_of(Stream* handle) {
  Context& context = current_context();
  Stream& stream = u64(handle) <= 1 ? context.streams[0] : *handle;
  require(stream.context == &context, INVALID_HANDLE, "the stream belongs to another context");
  note("stream", stream.number);
  return stream;
}

static Work waiting_for(Stream& stream, u64 count) {
  return [&stream, count] { stream.run_until(count); };
}

// The default stream and the blocking streams wait for each other.
static void order_implicitly(Stream& stream) {
  for (Stream& other : stream.context->streams) {
    if (!(stream.number == 0 ? other.is_blocking : stream.is_blocking && other.number == 0)) continue;
    if (other.capture) invalidate(other, STREAM_CAPTURE_IMPLICIT, "the default stream would wait for a captured one");
    if (!other.queue.empty()) stream.queue.push_back(waiting_for(other, other.submitted()));
  }
}

void Stream::submit(Work work) {
  if (capture) {
    require(!capture->is_invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier error has spoilt the capture");
    capture->graph.nodes.push_back(std::move(work));
    return;
  }
  order_implicitly(*this);
  queue.push_back(std::move(work));
}

void Stream::run_until(u64 count) {
  for (; finished < count; finished++, queue.pop_front()) {
    try {
      if (!context->failure) queue.front()();
    } catch (Error& error) {
      std::fprintf(stderr, "CUDA stand-in: %s\n", error.reason.c_str());
      note("fault", error.reason);
      context->failure = error.status;
    }
  }
}

static void finish(Stream& stream, u64 count) {
  stream.run_until(count);
  require(!stream.context->failure, stream.context->failure, "a kernel has faulted");
}

static void finish(Stream& stream) {
  if (stream.capture) invalidate(stream, STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
  order_implicitly(stream);
  finish(stream, stream.submitted());
}

API cuStreamCreate(Stream** stream, unsigned flags) {
  CALL({
    Context& context = current_context();
    *stream = &context.streams.emplace_back(Stream{&context, int(context.streams.size()), !(flags & 1)});
    note("stream", (*stream)->number);
  });
}

API cuStreamDestroy_v2(Stream*) { CALL({}); }

API cuStreamSynchronize(Stream* stream) {
  CALL({
    refuse_during_capture();
    finish(stream_of(stream));
  });
}

API cuCtxSynchronize() {
  CALL({
    for (Stream& stream : current_context().streams) finish(stream);
  });
}

API cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  CALL({ stream_of(stream).submit([=] { function(data); }); });
}

// Events

API cuEventCreate(Event** event, unsigned flags) {
  CALL({ *event = new Event{&current_context(), !(flags & 2)}; });
}
API cuEventDestroy_v2(Event* event) {
  CALL({ delete event; });
}

API cuEventRecord(Event* event, Stream* handle) {
  CALL({
    Stream& stream = stream_of(handle);
    require(event->context == stream.context, INVALID_HANDLE, "the event belongs to another context");
    auto time = std::make_shared<Clock::time_point>();
    stream.submit([=] { *time = Clock::now(); });
    *event = {event->context, event->is_timed, &stream, stream.submitted(), stream.capture.has_value(), time};
  });
}

API cuStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  CALL({
    Stream& stream = stream_of(handle);
    require(!event->is_captured, NOT_SUPPORTED, "the stand-in captures only one stream at a time");
    if (stream.capture) invalidate(stream, STREAM_CAPTURE_ISOLATION, "the event is outside the capture");
    if (event->stream) stream.submit(waiting_for(*event->stream, event->count));
  });
}

static void finish(const Event& event) {
  require(!event.is_captured, CAPTURED_EVENT, "the event was recorded in a capture");
  refuse_during_capture();
  if (event.stream) finish(*event.stream, event.count);
}

API cuEventSynchronize(Event* event) {
  CALL({ finish(*event); });
}

// The work is done just after the first query, so that a caller who polls gets an answer.
API cuEventQuery(Event* event) {
  CALL({
    bool was_done = event->is_done();
    finish(*event);
    require(was_done, NOT_READY, "its work has not run");
  });
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  CALL({
    require(start->is_timed && end->is_timed && start->stream && end->stream, INVALID_HANDLE, "an event has no time");
    require(start->is_done() && end->is_done(), NOT_READY, "an event's work has not run");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

// Graphs

API cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  CALL({ std::swap(*mode, thread_capture_mode); });
}

API cuStreamBeginCapture_v2(Stream* handle, CaptureMode mode) {
  CALL({
    Stream& stream = stream_of(handle);
    require(stream.number != 0, STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
    require(!stream.capture, ILLEGAL_STATE, "the stream is being captured already");
    stream.capture = {{stream.context}, mode, gettid()};
  });
}

API cuStreamIsCapturing(Stream* handle, int* status) {
  CALL({
    Stream& stream = stream_of(handle);
    for (Stream& other : stream.context->streams)
      require(stream.number || !other.is_blocking || !other.capture, STREAM_CAPTURE_IMPLICIT,
              "a blocking stream is being captured");
    *status = !stream.capture ? 0 : stream.capture->is_invalidated ? 2 : 1;
  });
}

API cuStreamEndCapture(Stream* handle, Graph** graph) {
  CALL({
    std::optional<Capture> capture;
    capture.swap(stream_of(handle).capture);
    require(capture.has_value(), ILLEGAL_STATE, "the stream is not being captured");
    require(!capture->is_invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier error has spoilt the capture");
    *graph = new Graph(capture->graph);
  });
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64) {
  CALL({ *executable = new Graph(*graph); });
}
API cuGraphDestroy(Graph* graph) {
  CALL({ delete graph; });
}
API cuGraphExecDestroy(Graph* executable) {
  CALL({ delete executable; });
}

API cuGraphLaunch(Graph* executable, Stream* handle) {
  CALL({
    Stream& stream = stream_of(handle);
    require(executable->context == stream.context, INVALID_HANDLE, "the graph belongs to another context");
    for (const Work& node : executable->nodes) stream.submit(node);
  });
}

}  // namespace driver
