// The way into every call, the log, and finding functions by name.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "driver.h"

namespace driver {

static std::recursive_mutex api_lock;
static FILE* log_file = std::getenv("CUDA_STAND_IN_LOG") ? std::fopen(std::getenv("CUDA_STAND_IN_LOG"), "a") : nullptr;
static std::string* log_line;
// The process that called cuInit. Its children cannot use CUDA.
static pid_t owner;

void require(bool condition, Status status, const char* reason) {
  if (!condition) throw Error{status, reason};
}

void note(const std::string& key, const std::string& value) { *log_line += " " + key + "=" + value; }
void note(const std::string& key, u64 value) { note(key, std::to_string(value)); }

static const char* status_name(int status) {
#define CASE(name, number) \
  if (status == number) return "CUDA_ERROR_" #name;
  STATUSES(CASE)
#undef CASE
  return status ? "CUDA_ERROR_UNKNOWN" : "CUDA_SUCCESS";
}

int call(const char* name, const Work& body) {
  if (owner != getpid()) return NOT_INITIALIZED;
  std::lock_guard held(api_lock);
  std::string line = name;
  log_line = &line;
  Status status = SUCCESS;
  try {
    body();
  } catch (Error& error) {
    status = error.status;
    line += std::string(" -> ") + status_name(status) + ": " + error.reason;
    if (status != NOT_READY) std::fprintf(stderr, "CUDA stand-in: %s\n", line.c_str());
  }
  if (log_file) {
    std::fprintf(log_file, "%s\n", line.c_str());
    std::fflush(log_file);
  }
  return status;
}

API cuInit(unsigned) {
  if (contexts().empty()) return NO_DEVICE;
  if (!owner) owner = getpid();
  CALL({});
}

API cuDriverGetVersion(int* version) {
  *version = 12080;
  return SUCCESS;
}

API cuGetErrorName(int status, const char** name) {
  *name = status_name(status);
  return SUCCESS;
}

API cuGetErrorString(int, const char** text) {
  *text = "the stand-in has written the reason to standard error";
  return SUCCESS;
}

static int not_implemented() {
  CALL({ throw Error{NOT_SUPPORTED, "the stand-in lacks this function"}; });
}

// IREE asks for more functions than it calls. As in NVIDIA's library, today's version of some ends in _v2.
API cuGetProcAddress(const char* name, void** function, int, u64) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(library, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(library, name);
  if (!*function) *function = (void*)not_implemented;
  return SUCCESS;
}

// Not NVIDIA's: from now on the log goes to this file, or nowhere.
API standInLogTo(const char* path) {
  std::lock_guard held(api_lock);
  if (log_file) std::fclose(log_file);
  log_file = path ? std::fopen(path, "a") : nullptr;
  return path && !log_file ? INVALID_VALUE : SUCCESS;
}

}  // namespace driver
