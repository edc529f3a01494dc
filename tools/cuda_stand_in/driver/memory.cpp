// Allocations and copies. New memory holds NaNs, and freeing waits for nothing.
#include <cstdlib>
#include <cstring>

#include "driver.h"

namespace driver {

// Set in every address on a device, so that a host that reads one crashes, as it does with a discrete card.
constexpr u64 DEVICE_BIT = 1ul << 55;
constexpr size_t CARD_BYTES = 4ul << 30, ALLOCATION_ALIGNMENT = 256;
// To fill a larger allocation would commit all its pages.
constexpr size_t MAX_POISONED_BYTES = 64 << 20;

struct Allocation {
  // None for pinned memory on the host, which every card reaches.
  Context* context;
  size_t size;
  // One from a pool may be used only between its allocation and its release, in the order of their streams.
  bool is_live;
};

static auto& allocations = *new std::map<u64, Allocation>;

static u8* host_bytes(u64 address) { return (u8*)(address & ~DEVICE_BIT); }

static u64 allocate(Context* context, size_t size, bool is_live = true) {
  note("bytes", size);
  require(size, INVALID_VALUE, "an allocation is empty");
  require(size <= CARD_BYTES - (context ? context->allocated_bytes : 0), OUT_OF_MEMORY, "the card is full");
  // The gap after it keeps an access that overruns out of the next one.
  void* bytes = std::aligned_alloc(ALLOCATION_ALIGNMENT, (size / ALLOCATION_ALIGNMENT + 2) * ALLOCATION_ALIGNMENT);
  require(bytes, OUT_OF_MEMORY, "the host is full");
  std::memset(bytes, 0xff, std::min(size, MAX_POISONED_BYTES));
  u64 address = u64(bytes) | (context ? DEVICE_BIT : 0);
  allocations[address] = {context, size, is_live};
  if (context) context->allocated_bytes += size;
  return address;
}

static Allocation& allocation_at(u64 address) {
  require(allocations.contains(address), INVALID_VALUE, "no allocation starts at this address");
  return allocations[address];
}

static void release(u64 address) {
  if (Allocation& allocation = allocation_at(address); allocation.context)
    allocation.context->allocated_bytes -= allocation.size;
  allocations.erase(address);
  std::free(host_bytes(address));
}

ptx::Region find_region(const Context& context, u64 address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return {};
  auto& [start, allocation] = *std::prev(after);
  bool is_reached = allocation.is_live && (!allocation.context || allocation.context == &context);
  return is_reached && address < start + allocation.size
             ? ptx::Region{start, start + allocation.size, host_bytes(start)}
             : ptx::Region{};
}

// The bytes that a copy reads or writes, as it runs.
static u8* checked_bytes(const Context& context, u64 address, size_t size) {
  if (address & DEVICE_BIT)
    require(address + size <= find_region(context, address).end, ILLEGAL_ADDRESS, "a copy is out of bounds");
  return host_bytes(address);
}

API cuMemAlloc_v2(u64* address, size_t size) {
  CALL({
    refuse_during_capture();
    *address = allocate(&current_context(), size);
  });
}

API cuMemHostAlloc(u64* address, size_t size, unsigned) {
  CALL({
    current_context();
    refuse_during_capture();
    *address = allocate(nullptr, size);
  });
}

// IREE's own tools put their inputs in managed memory, which the host reads and writes as it does pinned memory.
API cuMemAllocManaged(u64* address, size_t size, unsigned) { return cuMemHostAlloc(address, size, 0); }
API cuMemPrefetchAsync(u64, size_t, int, Stream* stream) {
  CALL({ stream_of(stream); });
}

API cuMemFree_v2(u64 address) {
  CALL({
    refuse_during_capture();
    release(address);
  });
}

API cuMemFreeHost(u64 address) {
  CALL({
    refuse_during_capture();
    release(address);
  });
}

API cuMemHostGetDevicePointer_v2(u64* mapped, u64 address, unsigned) {
  CALL({
    require(find_region(current_context(), address).bytes, INVALID_VALUE, "the memory is not pinned");
    *mapped = address;
  });
}

// Pools

// The start of CUmemPoolProps.
struct PoolProperties {
  int allocation_type, handle_types, location_type, location;
};

API cuMemPoolCreate(Context** pool, const PoolProperties* properties) {
  CALL({
    require(properties->allocation_type == 1 && properties->location_type == 1, INVALID_VALUE,
            "a pool is pinned, and on a device");
    require(context_of(properties->location).has_pools, NOT_SUPPORTED, "the card has no pools");
    *pool = &context_of(properties->location);
  });
}

API cuMemPoolDestroy(Context*) { CALL({}); }
API cuMemPoolSetAttribute(Context*, int, void*) { CALL({}); }
API cuMemPoolTrimTo(Context*, size_t) { CALL({}); }

API cuMemAllocFromPoolAsync(u64* result, size_t size, Context* pool, Stream* handle) {
  CALL({
    Stream& stream = stream_of(handle);
    if (!stream.capture) refuse_during_capture();
    u64 address = *result = allocate(pool, size, false);
    stream.submit([=] { allocation_at(address).is_live = true; });
  });
}

API cuMemFreeAsync(u64 address, Stream* handle) {
  CALL({
    Stream& stream = stream_of(handle);
    allocation_at(address);
    // A graph keeps its addresses for its next launch.
    if (stream.capture) return stream.submit([=] { allocation_at(address).is_live = false; });
    refuse_during_capture();
    stream.submit([=] { release(address); });
  });
}

// Copies. Even pageable memory is read and written only when the copy runs.

static void submit_copy(u64 target, u64 source, size_t size, Stream* handle) {
  Stream& stream = stream_of(handle);
  note("bytes", size);
  const Context* context = stream.context;
  stream.submit(
      [=] { std::memmove(checked_bytes(*context, target, size), checked_bytes(*context, source, size), size); });
}

API cuMemcpyAsync(u64 target, u64 source, size_t size, Stream* stream) {
  CALL({ submit_copy(target, source, size, stream); });
}

API cuMemcpyHtoDAsync_v2(u64 target, u64 source, size_t size, Stream* stream) {
  CALL({
    require(!(source & DEVICE_BIT), INVALID_VALUE, "the source is not on the host");
    submit_copy(target, source, size, stream);
  });
}

API cuMemcpyDtoHAsync_v2(u64 target, u64 source, size_t size, Stream* stream) {
  CALL({
    require(!(target & DEVICE_BIT), INVALID_VALUE, "the target is not on the host");
    submit_copy(target, source, size, stream);
  });
}

template <typename Element>
static void submit_fill(u64 address, Element value, size_t count, Stream* handle) {
  Stream& stream = stream_of(handle);
  note("bytes", count * sizeof value);
  require(address % sizeof value == 0, INVALID_VALUE, "the address is misaligned");
  const Context* context = stream.context;
  stream.submit([=] { std::fill_n((Element*)checked_bytes(*context, address, count * sizeof value), count, value); });
}

API cuMemsetD8Async(u64 address, u8 value, size_t count, Stream* stream) {
  CALL({ submit_fill(address, value, count, stream); });
}
API cuMemsetD16Async(u64 address, u16 value, size_t count, Stream* stream) {
  CALL({ submit_fill(address, value, count, stream); });
}
API cuMemsetD32Async(u64 address, u32 value, size_t count, Stream* stream) {
  CALL({ submit_fill(address, value, count, stream); });
}

// Not NVIDIA's: where a device's bytes really are, for the arrays that tests pass off as another library's.
API standInHostAddress(u8** bytes, u64 address) {
  *bytes = host_bytes(address);
  return SUCCESS;
}

}  // namespace driver
