// Serves calls from tests/cuda/emulator/client.py over stdin and stdout, so that Python needs no sanitizer runtime.
//
// A call's arguments are the ones that mmvto_fast._C would get. Each address comes with its tensor's bytes, which go
// into an allocation of exactly that size and alignment, and are sent back after the call.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "emulator.h"

namespace emulator {

class Call {
 public:
  ~Call() {
    for (const Buffer& buffer : buffers_)
      buffer.whole() ? free(buffer.allocation) : void(munmap(buffer.allocation, buffer.bytes));
  }

  // A number, an address, or a tuple or array of them.
  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, uintptr_t>) {
      return read_buffer();
    } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      std::conditional_t<std::is_floating_point_v<T>, double, int64_t> value;
      receive(&value, sizeof value);
      return T(value);
    } else {
      T parts;
      std::apply([&](auto&... part) { ((part = read<std::decay_t<decltype(part)>>()), ...); }, parts);
      return parts;
    }
  }

  void reply(int64_t result, const std::string& error) const {
    printf("%ld %d %zu %s\n", result, machine.current_device, machine.launches.size(), error.c_str());
    for (const Launch& l : machine.launches) {
      printf("%s %d %d %d %ld %ld %ld %ld\n", l.kernel.c_str(), l.blocks, l.cluster_blocks, l.device, l.stream,
             l.counts.mmas, l.counts.shared_accesses, l.counts.bank_conflicts);
    }
    for (const Buffer& buffer : buffers_) fwrite(buffer.tail(), 1, buffer.sent, stdout);
    fflush(stdout);
  }

 private:
  // Of a huge tensor only the tail is sent, and the rest is never backed by memory unless a kernel touches it.
  struct Buffer {
    int64_t bytes, sent, misalignment;
    char* allocation;

    bool whole() const { return sent == bytes; }
    char* tail() const { return allocation + misalignment + bytes - sent; }
  };

  static void receive(void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) _exit(0);  // the client has gone
  }

  uintptr_t read_buffer() {
    const auto bytes = read<int64_t>();
    if (bytes == 0) return 0;
    Buffer& buffer = buffers_.emplace_back(Buffer{bytes, read<int64_t>(), read<int64_t>(), nullptr});
    constexpr int kLazy = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    buffer.allocation = static_cast<char*>(buffer.whole() ? malloc(buffer.misalignment + bytes)
                                                          : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kLazy, -1, 0));
    receive(buffer.tail(), buffer.sent);
    return reinterpret_cast<uintptr_t>(buffer.allocation + buffer.misalignment);
  }

  std::vector<Buffer> buffers_;
};

// Answers each call with `dispatch(function, call)`, which reads the arguments of the function with that number.
template <class Dispatch>
[[noreturn]] void serve(Dispatch dispatch) {
  constexpr int kEndlessSeconds = 300;
  for (int gpus = Call().read<int>(); gpus > 0; --gpus) {
    const auto fields = Call().read<std::tuple<int, int, int, bool, int, int>>();
    machine.gpus.push_back(std::apply([](auto... field) { return Gpu{field...}; }, fields));
  }
  for (;;) {
    Call call;
    std::tie(machine.order, machine.edge_blocks) = call.read<std::tuple<Order, int>>();
    machine.launches.clear();
    alarm(kEndlessSeconds);
    try {
      call.reply(dispatch(call.read<int>(), call), "");
    } catch (const std::exception& error) {
      call.reply(0, error.what());
    }
    alarm(0);
  }
}

}  // namespace emulator
