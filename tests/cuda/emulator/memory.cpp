#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

Counts counts;
std::vector<Argument> arguments;

namespace {

// Who has touched a cell: an interval and a warp. Zero is nobody.
using Stamp = uint32_t;
constexpr int WARP_BITS = 6;
constexpr Stamp SEVERAL_WARPS = (1 << WARP_BITS) - 1;

const char* const ACCESS_NAMES[] = {"load", "store", "atomic", "load"};

}  // namespace

// A tensor or the shared memory, with a stamp for each cell and kind of access.
class Region {
 public:
  Region(std::string name, uint64_t start, uint64_t bytes, int cell_bytes, bool outlives_program)
      : name(name),
        start(start),
        bytes(bytes),
        cell_shift(std::countr_zero(unsigned(cell_bytes))),
        cells((bytes >> cell_shift) + 1),
        outlives_program(outlives_program) {
    // Pages come on first touch, so a huge tensor costs only what the kernel reaches.
    void* pages = mmap(nullptr, 3 * cells * sizeof(Stamp), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw Fault{"no memory to watch " + name};
    stamps = static_cast<Stamp*>(pages);
  }
  ~Region() { munmap(stamps, 3 * cells * sizeof(Stamp)); }

  bool holds(uint64_t address, int size) const {
    return address - start < bytes && address - start + size <= bytes;
  }

  // Two accesses race if they are of different kinds, or stores of different values, and come from
  // different programs, or from different warps with no barrier between them.
  void touch(const Memory& memory, Access access, uint64_t address, int size, int warp, bool changes_value) {
    const uint64_t first = (address - start) >> cell_shift, count = std::max(size >> cell_shift, 1);
    const Stamp now = memory.interval << WARP_BITS, mine = now | warp;
    const Stamp other_programs_end = outlives_program ? memory.first_interval_of_program << WARP_BITS : 0;
    const auto is_other_program = [=](Stamp stamp) { return stamp != 0 && stamp < other_programs_end; };
    const auto is_other_warp = [=](Stamp stamp) { return stamp >= now && stamp != mine; };

    for (int kind = 0; kind < 3; kind++) {
      if (!has_seen[kind] || (kind == int(access) && !changes_value)) continue;
      for (const Stamp *stamp = stamps + kind * cells + first, *end = stamp + count; stamp < end; stamp++)
        if (is_other_program(*stamp) || is_other_warp(*stamp))
          throw Fault{"race on " + name + ": " + ACCESS_NAMES[int(access)] + " after another " +
                      (is_other_warp(*stamp) ? "warp" : "program") + "'s " + ACCESS_NAMES[kind]};
    }
    has_seen[int(access)] = true;
    for (Stamp *stamp = stamps + int(access) * cells + first, *end = stamp + count; stamp < end; stamp++)
      if (!is_other_program(*stamp)) *stamp = is_other_warp(*stamp) ? now | SEVERAL_WARPS : mine;
  }

  const std::string name;
  const uint64_t start, bytes;

 private:
  const int cell_shift;
  const uint64_t cells;
  const bool outlives_program;
  Stamp* stamps;
  bool has_seen[3] = {};
};

Memory::Memory(const Kernel& kernel, const Launch& launch)
    : shared_data(launch.shared_bytes),
      local_data(kernel.local_bytes * launch.warps * LANES),
      shared(new Region("shared memory", 0, launch.shared_bytes, 1, false)),
      local_bytes(kernel.local_bytes) {
  for (const Argument& each : arguments)
    globals.emplace_back(
        new Region(each.name, each.start, each.bytes, std::min<int>(each.element_bytes, 4), true));
  for (const auto& table : kernel.tables)
    globals.emplace_back(new Region("a table", uint64_t(table.data()), table.size(), 1, true));
  for (int thread = 0; thread < launch.warps * LANES; thread++)
    for (size_t i = 0; i < kernel.parameters.size(); i++)
      std::memcpy(&local_data[thread * local_bytes + kernel.parameters[i].offset], launch.arguments[i],
                  kernel.parameters[i].bytes);
}

Memory::~Memory() = default;

void Memory::start_program() {
  if (interval >> (32 - WARP_BITS)) throw Fault{"the launch has too many programs and barriers to watch"};
  first_interval_of_program = ++interval;
  std::fill(shared_data.begin(), shared_data.end(), 0xff);  // NaN, or -1.
}

Region* Memory::find_global(uint64_t address, int bytes) {
  for (const auto& region : globals)
    if (region->holds(address, bytes)) return region.get();
  return nullptr;
}

uint8_t* Memory::reach(Space space, Access access, uint64_t address, int bytes, int thread,
                       const void* stored) {
  if (space == Space::generic) {
    space = address & LOCAL_WINDOW ? Space::local : address & SHARED_WINDOW ? Space::shared : Space::global;
    address &= ~(LOCAL_WINDOW | SHARED_WINDOW);
  }
  const auto fault = [&](const std::string& what) {
    return Fault{"a " + std::to_string(bytes) + "-byte " + ACCESS_NAMES[int(access)] + " " + what};
  };
  if (address & (bytes - 1)) throw fault("is misaligned");
  if (space != Space::global) address = uint32_t(address);  // Such a pointer may have 32 bits.
  if (space == Space::local) {
    if (address + bytes > uint64_t(local_bytes)) throw fault("reaches outside local memory");
    return &local_data[thread * local_bytes + address];
  }

  Region* region = shared.get();
  uint8_t* place = shared_data.data() + address;
  if (space == Space::global) {
    region = find_global(address, bytes);
    place = reinterpret_cast<uint8_t*>(address);
    if (!region) throw fault("reaches outside the kernel's tensors");
    if (sectors.empty() || sectors.back() != address / 32) sectors.push_back(address / 32);
  } else if (!region->holds(address, bytes)) {
    throw fault("reaches outside shared memory");
  }
  if (access != Access::volatile_load)
    region->touch(*this, access, address, bytes, thread / LANES, stored && std::memcmp(place, stored, bytes));
  return place;
}

void Memory::end_request(Access access) {
  if (sectors.empty()) return;
  std::sort(sectors.begin(), sectors.end());
  auto& traffic = counts.traffic[int(access == Access::volatile_load ? Access::load : access)];
  traffic.requests++;
  traffic.sectors += std::unique(sectors.begin(), sectors.end()) - sectors.begin();
  sectors.clear();
}
