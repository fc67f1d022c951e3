// The tensor cores of sm_80. A matrix is spread over a warp: each four lanes hold a row of an 8-row tile.
#include <cstring>

#include "addressing.h"
#include "halves.h"

namespace {

// A float32 of which the tensor cores read 10 bits of the fraction.
struct TensorFloat {
  uint32_t bits;
  operator double() const { return std::bit_cast<float>(bits & ~0x1fffu); }
};

template <class T>
constexpr int PER_REGISTER = sizeof(T) < 4 ? 4 / sizeof(T) : 1;

template <class T>
using Packed = std::array<T, PER_REGISTER<T>>;

// Read a factor as [row or column][k]. Its registers go down the tiles, and then along k.
template <class T, int ROWS, int K>
int read_factor(Warp& warp, const Instruction& instruction, int position, double (&factor)[ROWS][K]) {
  for (int k = 0; k < K; k += 4 * PER_REGISTER<T>)
    for (int row = 0; row < ROWS; row += 8, position++)
      for (int lane = 0; lane < LANES; lane++) {
        const auto values = warp.operand(instruction, position).get<Packed<T>>(lane);
        for (int i = 0; i < PER_REGISTER<T>; i++)
          factor[row + lane / 4][k + lane % 4 * PER_REGISTER<T> + i] = values[i];
      }
  return position;
}

// `mma d, a, b, c`: d = a b + c, for an a of M by K and a b of K by 8. The sum is rounded once.
template <class Sum, class Factor, int M, int K>
void multiply(Warp& warp, const Instruction& instruction) {
  double a[M][K], b[8][K];
  const int results = instruction.first_group;
  const int addend_at =
      read_factor<Factor>(warp, instruction, read_factor<Factor>(warp, instruction, results, a), b);
  Register sums[4];
  for (int position = 0; position < results; position++)
    for (int lane = 0; lane < LANES; lane++) {
      auto values = warp.operand(instruction, addend_at + position).get<Packed<Sum>>(lane);
      for (int i = 0; i < PER_REGISTER<Sum>; i++) {
        const int element = position * PER_REGISTER<Sum> + i;
        const int row = element / 2 * 8 + lane / 4, column = lane % 4 * 2 + element % 2;
        double sum = values[i];
        for (int k = 0; k < K; k++) sum += a[row][k] * b[column][k];
        values[i] = sum;
      }
      sums[position].set(lane, values);
    }
  for (int position = 0; position < results; position++)
    warp.write(warp.operand(instruction, position), sums[position], sizeof(Sum) == 8);
}

// In `ldmatrix` and `stmatrix`, lane 8 * tile + row gives the address of that row of 8 halves.
using Tile = uint16_t[8][8];

uint16_t& element(Tile& tile, int lane, int half, bool transposed) {
  return transposed ? tile[lane % 4 * 2 + half][lane / 4] : tile[lane / 4][lane % 4 * 2 + half];
}

Action load_tiles(int count, bool transposed) {
  return [=](Warp& warp, const Instruction& instruction) {
    Tile tiles[4];
    for (int lane = 0; lane < 8 * count; lane++) {
      const uint64_t address = address_in(warp, instruction, count, lane);
      std::memcpy(tiles[lane / 8][lane % 8],
                  warp.memory->reach(Space::shared, Access::load, address, 16, thread_of(warp, lane)), 16);
    }
    for (int i = 0; i < count; i++)
      for (int lane = 0; lane < LANES; lane++)
        warp.operand(instruction, i).low[lane] =
            element(tiles[i], lane, 0, transposed) | element(tiles[i], lane, 1, transposed) << 16;
  };
}

Action store_tiles(int count, bool transposed) {
  return [=](Warp& warp, const Instruction& instruction) {
    Tile tiles[4];
    for (int i = 0; i < count; i++)
      for (int lane = 0; lane < LANES; lane++)
        for (int half = 0; half < 2; half++)
          element(tiles[i], lane, half, transposed) = warp.operand(instruction, 1 + i).low[lane] >> 16 * half;
    for (int lane = 0; lane < 8 * count; lane++) {
      const uint16_t* row = tiles[lane / 8][lane % 8];
      const uint64_t address = address_in(warp, instruction, 0, lane);
      std::memcpy(warp.memory->reach(Space::shared, Access::store, address, 16, thread_of(warp, lane), row),
                  row, 16);
    }
  };
}

Rows rows([] {
  const std::pair<std::string, Step> products[] = {
      {"m16n8k16.f32.f16.f16.f32", multiply<float, Half, 16, 16>},
      {"m16n8k16.f16.f16.f16.f16", multiply<Half, Half, 16, 16>},
      {"m16n8k16.f32.bf16.bf16.f32", multiply<float, BFloat, 16, 16>},
      {"m16n8k8.f32.tf32.tf32.f32", multiply<float, TensorFloat, 16, 8>},
      {"m8n8k4.f64.f64.f64.f64", multiply<double, double, 8, 4>},
      {"m16n8k16.f64.f64.f64.f64", multiply<double, double, 16, 16>}};
  for (const auto& [form, product] : products) define("mma.row.col." + form, product, Flow::collective);

  for (int count : {1, 2, 4})
    for (bool transposed : {false, true}) {
      const std::string form = ".m8n8.shared.b16.x" + std::to_string(count) + (transposed ? ".trans" : "");
      define("ldmatrix" + form, load_tiles(count, transposed), Flow::collective);
      define("stmatrix" + form, store_tiles(count, transposed), Flow::collective);
    }
});

}  // namespace
