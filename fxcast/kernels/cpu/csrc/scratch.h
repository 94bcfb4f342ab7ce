// Working memory. Each thread keeps what it has used, because the page faults of a fresh buffer
// can cost more than the arithmetic done in it.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "tensor.h"

namespace fxcast {

constexpr size_t kHugePage = 2 << 20;

// Asks for one page fault per 2 MiB instead of 512, in memory that is about to be filled.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  uintptr_t start = round_up((uintptr_t)data, kHugePage);
  uintptr_t end = ((uintptr_t)data + bytes) / kHugePage * kHugePage;
  if (start < end) madvise((void*)start, end - start, MADV_HUGEPAGE);
#endif
}

// A stack of allocations, which all end when their `Scratch` does.
class Scratch {
 public:
  Scratch() : stack_(own_stack()), block_(stack_.block), used_(stack_.used) {}
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    stack_.block = block_;
    stack_.used = used_;
    if (block_ == 0 && used_ == 0) stack_.trim();
  }

  template <class T = float>
  T* allocate(Index count) {
    return static_cast<T*>(stack_.push(round_up(count * sizeof(T), kCacheLine)));
  }

  float* zeros(Index count) {
    float* data = allocate(count);
    std::fill_n(data, count, 0.f);
    return data;
  }

  // Rows are an odd number of cache lines apart, so that a column falls in different cache sets.
  Rows rows(Index count, Index columns) {
    constexpr Index kLineFloats = kCacheLine / sizeof(float);
    Index stride = (ceil_div(columns, kLineFloats) | 1) * kLineFloats;
    return {allocate(count * stride), stride};
  }

  // For rows that are read as whole vectors. What lay in their padding may be subnormal, and slow.
  Rows zero_rows(Index count, Index columns) {
    const Rows all = rows(count, columns);
    std::fill_n(all.data, count * all.stride, 0.f);
    return all;
  }

 private:
  static constexpr size_t kMostKept = 32 << 20;

  struct Block {
    std::unique_ptr<char, void (*)(void*)> data{nullptr, std::free};
    size_t size = 0;
  };

  struct Stack {
    std::vector<Block> blocks;
    size_t block = 0, used = 0;

    void* push(size_t bytes) {
      for (;; ++block, used = 0) {
        if (block == blocks.size()) blocks.emplace_back();
        if (used == 0 && (!blocks[block].data || blocks[block].size < bytes))
          blocks[block] = new_block(bytes);
        if (used + bytes <= blocks[block].size) break;
      }
      used += bytes;
      return blocks[block].data.get() + used - bytes;
    }

    void trim() {
      size_t kept = 0, total = 0;
      while (kept < blocks.size() && (total += blocks[kept].size) <= kMostKept) ++kept;
      blocks.resize(kept);
    }
  };

  static Block new_block(size_t bytes) {
    Block block;
    block.size = round_up(std::max(bytes, kHugePage), kHugePage);
    void* data;
    if (posix_memalign(&data, kHugePage, block.size)) throw std::bad_alloc();
    block.data.reset(static_cast<char*>(data));
    prefer_huge_pages(data, block.size);
    return block;
  }

  static Stack& own_stack() {
    static thread_local Stack stack;
    return stack;
  }

  Stack& stack_;
  size_t block_, used_;
};

}  // namespace fxcast
