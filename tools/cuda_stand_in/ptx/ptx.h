// What the driver asks of the interpreter: to load PTX, and to run one of its kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s64 = int64_t;

namespace ptx {

// The text is not PTX that this card, or this interpreter, can run.
struct Invalid {
  std::string reason;
};

// A kernel did what hardware traps on, or leaves undefined.
struct Fault {
  enum Kind { ADDRESS, ALIGNMENT, INSTRUCTION } kind;
  std::string reason;
};

struct Parameter {
  size_t offset, size, pointee_alignment;
};

struct Code;

struct Kernel {
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0;
  unsigned max_threads = 1024;
  std::shared_ptr<Code> code;
};

// Device addresses from `start` up to `end`, and where their bytes are.
struct Region {
  u64 start = 0, end = 0;
  u8* bytes = nullptr;
};

struct Launch {
  unsigned grid[3], block[3];
  size_t shared_bytes;
  std::vector<u8> parameters;
  // Gives the region that holds an address, or an empty one.
  std::function<Region(u64)> find_region;
};

// The kernels by name. `card` is a compute capability without its point.
std::map<std::string, Kernel> load(const std::string& text, int card);

void run(const Kernel& kernel, const Launch& launch);

}  // namespace ptx
