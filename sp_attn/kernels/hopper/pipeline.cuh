// How a block's warpgroups divide the work and wait for each other.

using u8 = unsigned char;
using u16 = unsigned short;  // a bf16 or fp16 value
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr int WARPGROUP = 128;  // threads
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;

inline int lane() { return threadIdx.x % 32; }
inline int warp() { return threadIdx.x / 32 % 4; }  // within its warpgroup

// -1 for the producer. The shuffle tells the compiler that a whole warp has the same one.
inline int consumer_index() { return __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0) - 1; }

// The producer hands most of its registers to the consumers. Each thread starts with an equal share of the SM's.
constexpr int FIRST_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int CONSUMER_REGISTERS = FIRST_REGISTERS + (FIRST_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
inline void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS)); }
inline void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS)); }

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class Layout>
inline Layout& shared_memory() {
  static_assert(sizeof(Layout) <= SHARED_BYTES);
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

// Comes between ordinary writes to shared memory and their use by the tensor cores or the copy engine.
inline void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// It passes through phases. One ends when all arrivals have come, and all bytes that were announced.
struct Barrier {
  u64 state;

  void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)); }
  u32 address() const { return shared_address(this); }

  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  void wait_for_phase(u32 phase) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }"
        ::"r"(address()), "r"(phase % 2) : "memory");
  }
};

// Passes items from writers to the consumers through a few slots. Each side counts the items for itself.
template <int SLOTS>
struct Channel {
  Barrier full[SLOTS], empty[SLOTS];

  void init(int writers = 1) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(writers);
      empty[slot].init(CONSUMER_WARPS);
    }
  }

  // Waits until the item's slot is free. A new barrier counts the phase before its first as over.
  Barrier& claim(u32 item) {
    empty[item % SLOTS].wait_for_phase(item / SLOTS + 1);
    return full[item % SLOTS];
  }

  void wait(u32 item) { full[item % SLOTS].wait_for_phase(item / SLOTS); }
  void release(u32 item) { empty[item % SLOTS].arrive_as_warp(); }
};

// Keeps the consumers out of step: only one at a time is between `take` and `pass`. It uses barriers 1 and up.
struct Turns {
  int consumer;

  explicit Turns(int consumer) : consumer(consumer) {
    if (consumer == CONSUMERS - 1) pass();
  }

  void take() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * WARPGROUP) : "memory"); }

  void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (consumer + 1) % CONSUMERS), "n"(2 * WARPGROUP) : "memory");
  }
};

// Waits for the other warps of this consumer.
inline void meet_warpgroup(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + CONSUMERS + consumer), "n"(WARPGROUP) : "memory");
}
