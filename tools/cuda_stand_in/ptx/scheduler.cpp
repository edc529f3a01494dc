// Runs a grid. Blocks go one at a time, and each warp goes as far as it can before the next starts. The order of the
// warps changes at each barrier, so a missing barrier gives wrong values.
#include "code.h"

namespace ptx {

// The lanes of a warp that are at one instruction.
struct Path {
  size_t position;
  Mask lanes;
  bool is_waiting = false;
};

class WarpRunner {
 public:
  Warp warp;

  WarpRunner(const Code& code, Block& block, Row* rows, unsigned first_thread, unsigned count)
      : warp{&block, rows}, code(code), first_thread(first_thread), present(ALL_LANES >> (WARP_SIZE - count)) {
    for (auto [value, row] : code.constants) warp[row].fill(value);
  }

  void start(const unsigned block_position[3]) {
    for (auto& [name, row] : code.special_registers)
      for (int lane = 0; lane < WARP_SIZE; lane++) warp[row][lane] = special_register(name, lane, block_position);
    for (Thread& thread : warp.threads) {
      thread.local.assign(code.local_bytes, POISON);
      thread.copies.clear();
    }
    paths = {{0, present}};
  }

  // Returns true at a barrier of the block, and false at the end.
  bool run_to_barrier() {
    try {
      while (!paths.empty()) {
        auto ready = std::ranges::find(paths, false, &Path::is_waiting);
        if (ready != paths.end()) advance(ready);
        else if (meet() == Flow::BLOCK_BARRIER) return true;
      }
      return false;
    } catch (Fault& fault) {
      fault.reason += ", at line " + std::to_string(line) + " in warp " + std::to_string(first_thread / WARP_SIZE);
      throw;
    }
  }

 private:
  const Code& code;
  unsigned first_thread;
  Mask present;
  // In order of position. The earliest goes first, so that lanes come together again after a branch.
  std::vector<Path> paths;
  int line = 0;

  u64 special_register(const std::string& name, int lane, const unsigned block_position[3]) const {
    if (name == "%laneid") return lane;
    const Launch& launch = warp.block->launch;
    unsigned thread = first_thread + lane, axis = name.back() - 'x';
    const unsigned* size = launch.block;
    unsigned thread_position[] = {thread % size[0], thread / size[0] % size[1], thread / size[0] / size[1]};
    if (axis < 3 && name.starts_with("%tid.")) return thread_position[axis];
    if (axis < 3 && name.starts_with("%ntid.")) return size[axis];
    if (axis < 3 && name.starts_with("%ctaid.")) return block_position[axis];
    if (axis < 3 && name.starts_with("%nctaid.")) return launch.grid[axis];
    throw Fault{Fault::INSTRUCTION, name + " is not implemented"};
  }

  void add(size_t position, Mask lanes, bool is_waiting = false) {
    if (!lanes) return;
    for (Path& path : paths)
      if (path.position == position && path.is_waiting == is_waiting) {
        path.lanes |= lanes;
        return;
      }
    paths.insert(std::ranges::upper_bound(paths, position, {}, &Path::position), {position, lanes, is_waiting});
  }

  Mask guarded(const Instruction& instruction, Mask lanes) {
    if (!instruction.guard) return lanes;
    Mask holds = 0;
    const Row& predicate = warp[*instruction.guard];
    for (int lane = 0; lane < WARP_SIZE; lane++) holds |= Mask(predicate[lane] & 1) << lane;
    return lanes & (instruction.is_guard_negated ? ~holds : holds);
  }

  // Runs a path until it branches, has to wait, or catches up with the next.
  void advance(std::vector<Path>::iterator path) {
    size_t position = path->position;
    Mask lanes = path->lanes;
    auto next = paths.erase(path);
    size_t stop = next == paths.end() ? code.instructions.size() : next->position;
    for (;;) {
      const Instruction& instruction = code.instructions[position];
      line = instruction.line;
      Mask active = guarded(instruction, lanes);
      if (instruction.flow != Flow::PLAIN) {
        add(position + 1, lanes & ~active);
        if (instruction.flow == Flow::BRANCH) branch(instruction, active);
        else if (instruction.flow != Flow::EXIT) add(position, active, true);
        return;
      }
      instruction.step(warp, active);
      if (++position == stop) return add(position, lanes);
    }
  }

  void branch(const Instruction& instruction, Mask lanes) {
    if (!instruction.selector) return add(instruction.targets[0], lanes);
    FOR_EACH_LANE(lane, lanes) {
      u32 index = warp[instruction.selector][lane];
      if (index >= instruction.targets.size()) throw Fault{Fault::INSTRUCTION, "a branch's index is out of range"};
      add(instruction.targets[index], 1u << lane);
    }
  }

  bool is_complete(const Path& path, Mask live, Mask at_warp_barriers) {
    const Instruction& instruction = code.instructions[path.position];
    if (instruction.flow == Flow::ALIGNED) return path.lanes == ALL_LANES;
    if (instruction.flow == Flow::BLOCK_BARRIER) return path.lanes == live;
    Mask members = warp[instruction.selector][std::countr_zero(path.lanes)];
    Mask arrived = instruction.flow == Flow::WARP_BARRIER ? at_warp_barriers : path.lanes;
    return !(path.lanes & ~members) && !(members & live & ~arrived);
  }

  // Every lane is waiting. This runs the instructions at which all have arrived that should, and returns their kind.
  Flow meet() {
    Mask live = 0, at_warp_barriers = 0;
    for (Path& path : paths) {
      live |= path.lanes;
      if (code.instructions[path.position].flow == Flow::WARP_BARRIER) at_warp_barriers |= path.lanes;
    }
    std::optional<Flow> met;
    for (Path& path : paths) {
      const Instruction& instruction = code.instructions[path.position];
      line = instruction.line;
      if (!is_complete(path, live, at_warp_barriers)) continue;
      if (instruction.step) instruction.step(warp, path.lanes);
      path = {path.position + 1, path.lanes};
      met = instruction.flow;
    }
    if (!met) throw Fault{Fault::INSTRUCTION, "a warp is split at an instruction that needs it whole"};
    return *met;
  }
};

static void run_block(std::deque<WarpRunner>& warps, const unsigned position[3]) {
  for (WarpRunner& warp : warps) warp.start(position);
  bool is_reversed = position[0] % 2;
  for (bool is_live = true; is_live; is_reversed = !is_reversed) {
    is_live = false;
    for (size_t turn = 0; turn < warps.size(); turn++)
      is_live |= warps[is_reversed ? warps.size() - 1 - turn : turn].run_to_barrier();
  }
}

void run(const Kernel& kernel, const Launch& launch) {
  const Code& code = *kernel.code;
  unsigned threads = launch.block[0] * launch.block[1] * launch.block[2];
  // It outlasts the launch, since fresh memory costs a page fault for each page. The driver runs one kernel at a time.
  static auto& register_file = *new std::vector<Row>;
  register_file.resize(std::max(register_file.size(), code.rows * ((threads + WARP_SIZE - 1) / WARP_SIZE)));
  Block block{launch};
  std::deque<WarpRunner> warps;
  for (unsigned first = 0; first < threads; first += WARP_SIZE) {
    Row* rows = &register_file[code.rows * warps.size()];
    warps.emplace_back(code, block, rows, first, std::min<unsigned>(WARP_SIZE, threads - first));
  }
  unsigned position[3];
  auto& [x, y, z] = position;
  for (z = 0; z < launch.grid[2]; z++)
    for (y = 0; y < launch.grid[1]; y++)
      for (x = 0; x < launch.grid[0]; x++) {
        block.shared.assign(launch.shared_bytes, POISON);
        run_block(warps, position);
      }
}

}  // namespace ptx
