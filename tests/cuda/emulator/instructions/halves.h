// The 16-bit floats. Arithmetic on them is done in a wider type, and rounded once.
#pragma once

#include <bit>
#include <cstdint>

struct Half {
  _Float16 value;

  Half() = default;
  Half(double wide)
      : value(float(wide) == wide ? _Float16(float(wide)) : _Float16(wide)) {}  // The first is quicker.
  operator double() const { return float(value); }
};

struct BFloat {
  uint16_t bits;

  BFloat() = default;
  BFloat(double wide) {
    const uint32_t single = std::bit_cast<uint32_t>(float(wide));
    bits = wide != wide ? 0x7fff : (single + 0x7fff + (single >> 16 & 1)) >> 16;
  }
  operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
