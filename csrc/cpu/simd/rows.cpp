#include "cpu/simd/rows.h"

#include <algorithm>

#include "cpu/simd/conversions.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

// Up to a register's worth of values that lie `stride` apart, and then zeros.
template <class T, class Format>
FUSED_GRU_INLINE auto gather(const char* from, int64_t stride, int count) {
  using Stored = typename Format::Stored;
  // In a register: a wide load of an array would wait for each of the stores that filled it.
  typedef Stored Values __attribute__((vector_size(kLanes<T> * sizeof(Stored))));
  Values values{};
  unrolled<kLanes<T>>([&](int i) FUSED_GRU_LAMBDA {
    Stored value{};
    if (i < count) std::memcpy(&value, from + i * stride * int64_t{sizeof value}, sizeof value);
    values[i] = value;
  });
  return Format::load(&values);
}

template <class T, class Format>
FUSED_GRU_INLINE void scatter(char* to, int64_t stride, int count, typename Format::Register from) {
  typename Format::Stored values[kLanes<T>];
  constexpr int64_t kSize = sizeof *values;
  Format::store(values, from);
  unrolled<kLanes<T>>([&](int i) FUSED_GRU_LAMBDA {
    if (i < count) std::memcpy(to + i * stride * kSize, values + i, kSize);
  });
}

// How many of the rows can move in square blocks, because the tensor's columns are contiguous.
template <class T>
int64_t rows_in_blocks(const Rows& rows) {
  const Tensor& tensor = rows.tensor;
  const bool by_columns = tensor && tensor.stride[1] == 1 && tensor.stride[2] > 1 && !rows.order;
  return by_columns ? rows.count / kLanes<T> * kLanes<T> : 0;
}

// Calls body(format, row, column, width) for the square blocks that cover some rows.
template <class T, class Body>
void for_each_square(const Rows& rows, int64_t columns, const Body& body) {
  with_format<T>(rows.tensor.dtype, [&](auto format) {
    for (int64_t k = 0; k < columns; k += kLanes<T>) {
      const int width = std::min<int64_t>(kLanes<T>, columns - k);
      for (int64_t i = 0; i < rows.count; i += kLanes<T>) body(format, i, k, width);
    }
  });
}

template <class T>
void read_squares(const Rows& from, int64_t columns, Matrix<T> to) {
  using S = Simd<T>;
  const int64_t pitch = from.tensor.stride[2] * size_of(from.tensor.dtype);
  for_each_square<T>(
      from, columns, [&](auto format, int64_t i, int64_t k, int width) FUSED_GRU_LAMBDA {
        const char* first = from.tensor.at(0, i, k);
        auto block = Vec<T, kLanes<T>>::from([&](int j) FUSED_GRU_LAMBDA {
          return j < width ? format.load(first + j * pitch) : S::broadcast(0);
        });
        S::transpose(block.at);
        unrolled<kLanes<T>>([&](int j) FUSED_GRU_LAMBDA { S::store(to[i + j] + k, block.at[j]); });
      });
}

template <class T>
void write_squares(Matrix<T> from, int64_t columns, const Rows& to) {
  using S = Simd<T>;
  const int64_t pitch = to.tensor.stride[2] * size_of(to.tensor.dtype);
  for_each_square<T>(to, columns,
                     [&](auto format, int64_t i, int64_t k, int width) FUSED_GRU_LAMBDA {
                       char* first = to.tensor.at(0, i, k);
                       auto block = Vec<T, kLanes<T>>::from(
                           [&](int j) FUSED_GRU_LAMBDA { return S::load(from[i + j] + k); });
                       S::transpose(block.at);
                       unrolled<kLanes<T>>([&](int j) FUSED_GRU_LAMBDA {
                         if (j < width) format.store(first + j * pitch, block.at[j]);
                       });
                     });
}

}  // namespace

template <class T>
void read_rows(const Rows& from, int64_t columns, Matrix<T> to) {
  using S = Simd<T>;
  const int64_t count = from.count, whole = columns / kLanes<T> * kLanes<T>;
  if (!from.tensor) {
    for (int64_t i = 0; i < count; ++i) std::fill_n(to[i], vectors_for<T>(columns) * kLanes<T>, 0);
  } else if (is_native<T>(from.tensor)) {
    for (int64_t i = 0; i < count; ++i) {
      const T* row = static_cast<const T*>(from.tensor.data) + from.offset(i);
      for (int64_t k = 0; k < whole; k += kLanes<T>) S::store(to[i] + k, S::load(row + k));
      if (whole < columns) S::store(to[i] + whole, S::load(row + whole, columns - whole));
    }
  } else if (from.tensor.stride[2] == 0 && holds<T>(from.tensor)) {
    // One value for each row, as a scale that all units share has, or the gradient of a sum.
    for (int64_t i = 0; i < count; ++i) {
      const auto same = S::broadcast(static_cast<const T*>(from.tensor.data)[from.offset(i)]);
      for (int64_t k = 0; k < whole; k += kLanes<T>) S::store(to[i] + k, same);
      if (whole < columns) {
        S::store(to[i] + whole, S::first_lanes(columns - whole) ? same : S::broadcast(0));
      }
    }
  } else {
    const int64_t done = rows_in_blocks<T>(from);
    if (done > 0) read_squares(from.part(0, done), columns, to);
    with_format<T>(from.tensor.dtype, [=, &from](auto format) {
      using Format = decltype(format);
      constexpr int64_t kSize = sizeof(typename Format::Stored);
      const int64_t stride = from.tensor.stride[2];
      for (int64_t i = done; i < count; ++i) {
        const char* row = static_cast<const char*>(from.tensor.data) + from.offset(i) * kSize;
        const auto some = [&](int64_t k, int size) FUSED_GRU_LAMBDA {
          return gather<T, Format>(row + k * stride * kSize, stride, size);
        };
        const auto fill = [&](const auto& values) FUSED_GRU_LAMBDA {
          for (int64_t k = 0; k < whole; k += kLanes<T>) S::store(to[i] + k, values(k));
        };
        if (stride == 1) {
          fill([&](int64_t k) FUSED_GRU_LAMBDA { return format.load(row + k * kSize); });
        } else if (stride == 0) {
          fill([same = some(0, kLanes<T>)](int64_t) FUSED_GRU_LAMBDA { return same; });
        } else {
          fill([&](int64_t k) FUSED_GRU_LAMBDA { return some(k, kLanes<T>); });
        }
        if (whole < columns) S::store(to[i] + whole, some(whole, columns - whole));
      }
    });
  }
}

template <class T>
void write_rows(Matrix<T> from, int64_t columns, const Rows& to) {
  using S = Simd<T>;
  if (!to.tensor) return;
  const int64_t count = to.count, whole = columns / kLanes<T> * kLanes<T>;
  if (is_native<T>(to.tensor)) {
    for (int64_t i = 0; i < count; ++i) {
      T* row = static_cast<T*>(to.tensor.data) + to.offset(i);
      for (int64_t k = 0; k < whole; k += kLanes<T>) S::store(row + k, S::load(from[i] + k));
      if (whole < columns) S::store(row + whole, S::load(from[i] + whole), columns - whole);
    }
    return;
  }
  const int64_t done = rows_in_blocks<T>(to);
  if (done > 0) write_squares(from, columns, to.part(0, done));
  with_format<T>(to.tensor.dtype, [=, &to](auto format) {
    using Format = decltype(format);
    constexpr int64_t kSize = sizeof(typename Format::Stored);
    const int64_t stride = to.tensor.stride[2];
    for (int64_t i = done; i < count; ++i) {
      char* row = static_cast<char*>(to.tensor.data) + to.offset(i) * kSize;
      const auto some = [&](int64_t k, int size) FUSED_GRU_LAMBDA {
        scatter<T, Format>(row + k * stride * kSize, stride, size, S::load(from[i] + k));
      };
      for (int64_t k = 0; k < whole; k += kLanes<T>) {
        stride == 1 ? format.store(row + k * kSize, S::load(from[i] + k)) : some(k, kLanes<T>);
      }
      if (whole < columns) some(whole, columns - whole);
    }
  });
}

void zero_rows(const Rows& rows, int64_t columns) {
  const Tensor& tensor = rows.tensor;
  if (!tensor) return;
  const int64_t size = size_of(tensor.dtype), run = tensor.stride[2] == 1 ? columns : 1;
  if (run == columns && tensor.stride[1] == columns && !rows.order) {
    return void(std::memset(tensor.data, 0, rows.count * columns * size));
  }
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t k = 0; k < columns; k += run) {
      std::memset(tensor.at(0, 0, k) + rows.offset(i) * size, 0, run * size);
    }
  }
}

template void read_rows(const Rows&, int64_t, Matrix<float>);
template void read_rows(const Rows&, int64_t, Matrix<double>);
template void write_rows(Matrix<float>, int64_t, const Rows&);
template void write_rows(Matrix<double>, int64_t, const Rows&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
