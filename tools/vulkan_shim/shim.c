// A Vulkan driver that passes everything on to lavapipe, but describes another card, and keeps to what it has said.
// Vulkan's loader and layers sit above it, so they check code against that card. The variables SHIM_* set it up.
// With none of them it is lavapipe, except that a thread sleeps while it waits.

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vulkan/vulkan.h>

#define MIB (1ull << 20)
#define REAL(name) static PFN_##name real_##name

REAL(vkGetDeviceProcAddr);
REAL(vkGetPhysicalDeviceProperties2);
REAL(vkGetPhysicalDeviceFeatures);
REAL(vkGetPhysicalDeviceFeatures2);
REAL(vkGetPhysicalDeviceMemoryProperties);
REAL(vkGetPhysicalDeviceMemoryProperties2);
REAL(vkGetBufferMemoryRequirements);
REAL(vkGetBufferMemoryRequirements2);
REAL(vkAllocateMemory);
REAL(vkWaitSemaphores);

// A number, or -1 to leave lavapipe's.
static long setting(const char *name) {
  const char *text = getenv(name);
  return text ? atol(text) : -1;
}

static void change(uint32_t *property, const char *name) {
  if (setting(name) >= 0) *property = setting(name);
}

// Properties and features

// Vulkan has most properties twice: in a structure of their own, and in that of a version.
#define CHANGE_SUBGROUP(p) change(&(p)->subgroupSize, "SHIM_SUBGROUP_SIZE")
#define CHANGE_SIZE_CONTROL(p)                             \
  change(&(p)->minSubgroupSize, "SHIM_MIN_SUBGROUP_SIZE"); \
  change(&(p)->maxSubgroupSize, "SHIM_MAX_SUBGROUP_SIZE"); \
  change(&(p)->requiredSubgroupSizeStages, "SHIM_REQUIRED_SIZE_STAGES")
#define CHANGE_FLOAT_CONTROLS(p)                                                  \
  change((uint32_t *)&(p)->denormBehaviorIndependence, "SHIM_DENORM_INDEPENDENCE"); \
  change(&(p)->shaderDenormPreserveFloat16, "SHIM_DENORM_16");                    \
  change(&(p)->shaderDenormPreserveFloat32, "SHIM_DENORM_32");                    \
  change(&(p)->shaderRoundingModeRTEFloat64, "SHIM_ROUNDING_64")
#define WHERE(type, structure, apply) \
  if (item->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type) { apply((VkPhysicalDevice##structure *)item); }

static void shim_vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
  real_vkGetPhysicalDeviceProperties2(device, out);
  change(&out->properties.limits.maxPerStageDescriptorStorageBuffers, "SHIM_STORAGE_BUFFERS");
  if (setting("SHIM_WINDOW_MIB") > 0) out->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  for (VkBaseOutStructure *item = out->pNext; item; item = item->pNext) {
    WHERE(SUBGROUP_PROPERTIES, SubgroupProperties, CHANGE_SUBGROUP)
    WHERE(VULKAN_1_1_PROPERTIES, Vulkan11Properties, CHANGE_SUBGROUP)
    WHERE(SUBGROUP_SIZE_CONTROL_PROPERTIES, SubgroupSizeControlProperties, CHANGE_SIZE_CONTROL)
    WHERE(VULKAN_1_3_PROPERTIES, Vulkan13Properties, CHANGE_SIZE_CONTROL)
    WHERE(FLOAT_CONTROLS_PROPERTIES, FloatControlsProperties, CHANGE_FLOAT_CONTROLS)
    WHERE(VULKAN_1_2_PROPERTIES, Vulkan12Properties, CHANGE_FLOAT_CONTROLS)
  }
}

static void shim_vkGetPhysicalDeviceFeatures(VkPhysicalDevice device, VkPhysicalDeviceFeatures *out) {
  real_vkGetPhysicalDeviceFeatures(device, out);
  change(&out->shaderInt64, "SHIM_INT64");
}

static void shim_vkGetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *out) {
  real_vkGetPhysicalDeviceFeatures2(device, out);
  change(&out->features.shaderInt64, "SHIM_INT64");
}

// With SHIM_WINDOW_MIB, the memory of a discrete card whose window for the host has that size

enum { CARD_HEAP, SYSTEM_HEAP, WINDOW_HEAP };
#define LOCAL VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
#define MAPPED (VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)

static const VkMemoryType types[] = {
    {0, SYSTEM_HEAP},
    {LOCAL, CARD_HEAP},
    {MAPPED, SYSTEM_HEAP},
    {MAPPED | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, SYSTEM_HEAP},
    {LOCAL | MAPPED, WINDOW_HEAP},
};
#define TYPE_COUNT (sizeof types / sizeof *types)

// All that each heap has ever given out. A test may read it.
VkDeviceSize shim_allocated[3];

static VkMemoryHeap heap(uint32_t index) {
  if (index == SYSTEM_HEAP) return (VkMemoryHeap){16384 * MIB, 0};
  return (VkMemoryHeap){(index == CARD_HEAP ? 8192 : setting("SHIM_WINDOW_MIB")) * MIB, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
}

static void shim_vkGetPhysicalDeviceMemoryProperties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *out) {
  *out = (VkPhysicalDeviceMemoryProperties){.memoryTypeCount = TYPE_COUNT, .memoryHeapCount = 3};
  memcpy(out->memoryTypes, types, sizeof types);
  for (uint32_t index = 0; index < 3; index++) out->memoryHeaps[index] = heap(index);
}

static void shim_vkGetPhysicalDeviceMemoryProperties2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *out) {
  shim_vkGetPhysicalDeviceMemoryProperties(device, &out->memoryProperties);
}

static void shim_vkGetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out) {
  real_vkGetBufferMemoryRequirements(device, buffer, out);
  out->memoryTypeBits = (1 << TYPE_COUNT) - 1;
}

static void shim_vkGetBufferMemoryRequirements2(VkDevice device, const VkBufferMemoryRequirementsInfo2 *info,
                                                VkMemoryRequirements2 *out) {
  real_vkGetBufferMemoryRequirements2(device, info, out);
  out->memoryRequirements.memoryTypeBits = (1 << TYPE_COUNT) - 1;
}

static VkResult shim_vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                                      const VkAllocationCallbacks *callbacks, VkDeviceMemory *out) {
  uint32_t index = types[info->memoryTypeIndex].heapIndex;
  if (shim_allocated[index] + info->allocationSize > heap(index).size) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  shim_allocated[index] += info->allocationSize;
  VkMemoryAllocateInfo in_lavapipe = *info;
  in_lavapipe.memoryTypeIndex = 0;
  return real_vkAllocateMemory(device, &in_lavapipe, callbacks, out);
}

// Waiting

// lavapipe spins while it waits for any of several semaphores, which two of IREE's threads do until the device closes.
static VkResult shim_vkWaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *info, uint64_t timeout) {
  if (!(info->flags & VK_SEMAPHORE_WAIT_ANY_BIT) || timeout != UINT64_MAX)
    return real_vkWaitSemaphores(device, info, timeout);
  struct timespec pause = {.tv_nsec = 20000};
  VkResult result;
  while ((result = real_vkWaitSemaphores(device, info, 0)) == VK_TIMEOUT) {
    nanosleep(&pause, NULL);
    if (pause.tv_nsec < 4000000) pause.tv_nsec += pause.tv_nsec / 8;
  }
  return result;
}

// The interface to Vulkan's loader

static PFN_vkVoidFunction shim_vkGetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction intercepted(const char *name, PFN_vkVoidFunction real) {
#define INTERCEPT(function)                     \
  if (real && strcmp(name, #function) == 0) {   \
    real_##function = (PFN_##function)real;     \
    return (PFN_vkVoidFunction)shim_##function; \
  }
  INTERCEPT(vkGetDeviceProcAddr)
  INTERCEPT(vkGetPhysicalDeviceProperties2)
  INTERCEPT(vkGetPhysicalDeviceFeatures)
  INTERCEPT(vkGetPhysicalDeviceFeatures2)
  INTERCEPT(vkWaitSemaphores)
  if (setting("SHIM_WINDOW_MIB") > 0) {
    INTERCEPT(vkGetPhysicalDeviceMemoryProperties)
    INTERCEPT(vkGetPhysicalDeviceMemoryProperties2)
    INTERCEPT(vkGetBufferMemoryRequirements)
    INTERCEPT(vkGetBufferMemoryRequirements2)
    INTERCEPT(vkAllocateMemory)
  }
  return real;
}

static PFN_vkVoidFunction shim_vkGetDeviceProcAddr(VkDevice device, const char *name) {
  return intercepted(name, real_vkGetDeviceProcAddr(device, name));
}

static void *in_lavapipe(const char *name) { return dlsym(dlopen(getenv("SHIM_LAVAPIPE"), RTLD_NOW), name); }

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
  VkResult (*negotiate)(uint32_t *) = in_lavapipe(__func__);
  return negotiate(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
  PFN_vkGetInstanceProcAddr look_up = in_lavapipe(__func__);
  return intercepted(name, look_up(instance, name));
}
