// The cards that CUDA_STAND_IN_CARDS lists, and their primary contexts.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "driver.h"

namespace driver {

static thread_local Context* current;

// From the table of compute capabilities in the CUDA programming guide.
size_t Context::max_shared_bytes() const {
  switch (architecture) {
    case 70:
    case 72: return 96 << 10;
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 90:
    case 100:
    case 103: return 227 << 10;
    default: return architecture < 70 ? 48 << 10 : 99 << 10;
  }
}

// A card is written as sm_89, or as sm_89-no-pools if it has no stream-ordered allocator, as under some hypervisors.
static std::deque<Context>* read_cards() {
  auto* found = new std::deque<Context>;
  const char *visible = std::getenv("CUDA_VISIBLE_DEVICES"), *cards = std::getenv("CUDA_STAND_IN_CARDS");
  if (visible && !*visible) return found;
  for (const char* card = cards ? cards : "sm_90"; (card = std::strstr(card, "sm_"));) {
    char* rest;
    int architecture = std::strtol(card + 3, &rest, 10);
    Context& context =
        found->emplace_back(Context{int(found->size()), architecture, !std::string(rest).starts_with("-no-pools")});
    context.streams.push_back({&context, 0, false});
    card = rest;
  }
  return found;
}

std::deque<Context>& contexts() {
  // Nothing is destroyed at exit, when other threads may still call.
  static auto* all = read_cards();
  return *all;
}

Context& context_of(int ordinal) {
  require(size_t(ordinal) < contexts().size(), INVALID_DEVICE, "there is no such card");
  return contexts()[ordinal];
}

Context& current_context() {
  require(current, INVALID_CONTEXT, "the thread has no context");
  require(!current->failure, current->failure, "a kernel has faulted");
  return *current;
}

static int attribute_of(const Context& card, int attribute) {
  switch (attribute) {
    case 1:
    case 2:
    case 3: return 1024;  // The threads in a block, and along its X and Y.
    case 4: return 64;
    case 5: return 0x7fffffff;  // The blocks along X, Y and Z.
    case 6:
    case 7: return 65535;
    case 8: return 48 << 10;  // Shared memory, without opting in.
    case 10: return 32;       // The size of a warp.
    case 16: return 4;        // Multiprocessors.
    case 19:
    case 41:
    case 89: return 1;  // Mapped host memory, unified addresses and concurrent managed access.
    case 75: return card.architecture / 10;
    case 76: return card.architecture % 10;
    case 97: return card.max_shared_bytes();
    case 115: return card.has_pools;
    default: return 0;
  }
}

API cuDeviceGetCount(int* count) {
  CALL({ *count = contexts().size(); });
}
API cuDeviceGet(int* device, int ordinal) {
  CALL({ *device = context_of(ordinal).ordinal; });
}
API cuDeviceGetAttribute(int* value, int attribute, int device) {
  CALL({ *value = attribute_of(context_of(device), attribute); });
}
API cuDeviceGetUuid(char* uuid, int device) {
  CALL({ std::memset(uuid, context_of(device).ordinal + 1, 16); });
}

API cuDeviceGetName(char* name, int length, int device) {
  CALL({ std::snprintf(name, length, "Stand-in sm_%d", context_of(device).architecture); });
}

API cuDevicePrimaryCtxRetain(Context** context, int device) {
  CALL({ *context = &context_of(device); });
}
API cuDevicePrimaryCtxRelease_v2(int device) {
  CALL({ context_of(device); });
}
API cuCtxGetCurrent(Context** context) {
  CALL({ *context = current; });
}
API cuCtxSetCurrent(Context* context) {
  CALL({ current = context; });
}

// Not NVIDIA's: lets a test go on after a kernel's fault, which on hardware only a new process can.
API standInForgetFault(int device) {
  CALL({ context_of(device).failure = SUCCESS; });
}

}  // namespace driver
