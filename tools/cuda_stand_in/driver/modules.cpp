// Loading PTX, and launching its kernels.
#include <cstdio>
#include <cstring>

#include "driver.h"

namespace driver {

struct Function {
  Context* context;
  std::string name;
  // It has no code once its module has been unloaded.
  ptx::Kernel kernel;
  size_t max_shared_bytes = 48 << 10;
};

// It is never deleted, so that a launch of one of its functions can still be refused.
using Module = std::map<std::string, Function>;

// From CUjit_option and CUfunction_attribute.
constexpr int ERROR_LOG_BUFFER = 5, ERROR_LOG_SIZE = 6, MAX_DYNAMIC_SHARED_BYTES = 8;

static void write_error_log(const std::string& text, unsigned count, const int* options, void** values) {
  char* buffer = nullptr;
  size_t size = 0;
  for (unsigned at = 0; at < count; at++) {
    if (options[at] == ERROR_LOG_BUFFER) buffer = (char*)values[at];
    if (options[at] == ERROR_LOG_SIZE) size = u32(u64(values[at]));
  }
  if (buffer) std::snprintf(buffer, size, "%s", text.c_str());
}

API cuModuleLoadDataEx(Module** module, const char* text, unsigned count, const int* options, void** values) {
  CALL({
    Context& context = current_context();
    refuse_during_capture();
    try {
      auto kernels = ptx::load(text, context.architecture);
      *module = new Module;
      for (auto& [name, kernel] : kernels) (**module)[name] = {&context, name, kernel};
    } catch (ptx::Invalid& invalid) {
      write_error_log(invalid.reason, count, options, values);
      throw Error{INVALID_PTX, invalid.reason};
    }
  });
}

API cuModuleUnload(Module* module) {
  CALL({
    refuse_during_capture();
    for (auto& [name, function] : *module) function.kernel.code.reset();
  });
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  CALL({
    note("name", name);
    require(module->contains(name), NOT_FOUND, "the module has no such kernel");
    *function = &module->at(name);
  });
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  CALL({
    if (attribute != MAX_DYNAMIC_SHARED_BYTES) return;
    require(size_t(value) <= function->context->max_shared_bytes(), INVALID_VALUE, "the card has less shared memory");
    function->max_shared_bytes = value;
  });
}

static void check_shape(const Function& function, const ptx::Launch& launch) {
  const unsigned *grid = launch.grid, *block = launch.block;
  u64 threads = u64(block[0]) * block[1] * block[2];
  require(grid[0] && grid[1] && grid[2] && threads, INVALID_VALUE, "the launch is empty");
  require(grid[0] <= 0x7fffffff && grid[1] <= 65535 && grid[2] <= 65535, INVALID_VALUE, "the grid is too large");
  require(threads <= std::min(function.kernel.max_threads, 1024u) && block[2] <= 64, INVALID_VALUE,
          "the block is too large");
  require(launch.shared_bytes <= function.max_shared_bytes, INVALID_VALUE,
          "the kernel has not opted in to so much shared memory");
}

static std::vector<u8> copy_parameters(const ptx::Kernel& kernel, void** values) {
  std::vector<u8> bytes(kernel.parameter_bytes);
  for (const ptx::Parameter& parameter : kernel.parameters) {
    std::memcpy(&bytes[parameter.offset], *values++, parameter.size);
    // NVIDIA's compiler relies on the alignment that a kernel declares.
    bool is_aligned =
        parameter.pointee_alignment == 1 || *(u64*)&bytes[parameter.offset] % parameter.pointee_alignment == 0;
    require(is_aligned, MISALIGNED_ADDRESS, "a pointer is less aligned than the kernel declares");
  }
  return bytes;
}

static void run_kernel(const Function& function, const ptx::Launch& launch) {
  require(function.kernel.code != nullptr, ILLEGAL_INSTRUCTION, "a module was unloaded before its kernel ran");
  try {
    ptx::run(function.kernel, launch);
  } catch (ptx::Fault& fault) {
    const Status statuses[] = {ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, ILLEGAL_INSTRUCTION};
    throw Error{statuses[fault.kind], function.name + ": " + fault.reason};
  }
}

API cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* handle, void** parameters,
                   void** extra) {
  CALL({
    note("name", function->name);
    Stream& stream = stream_of(handle);
    note("blocks", u64(grid_x) * grid_y * grid_z);
    note("threads", block_x * block_y * block_z);
    note("shared", shared_bytes);
    require(function->context == stream.context, INVALID_HANDLE, "the kernel belongs to another context");
    require(!extra, NOT_SUPPORTED, "the stand-in takes parameters only one by one");
    ptx::Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
    check_shape(*function, launch);
    launch.parameters = copy_parameters(function->kernel, parameters);
    launch.find_region = [context = stream.context](u64 address) { return find_region(*context, address); };
    stream.submit([function = function, launch] { run_kernel(*function, launch); });
  });
}

}  // namespace driver
