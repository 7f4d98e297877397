// One message, as one kernel. Like NCCL's, each block is a channel that holds a whole SM while it moves its share.
// message_kernel.py compiles and launches it, and defines THREADS, MOST_BUFFERS and NOISE_BYTES.

typedef unsigned long long u64;

// What the blocks of a message share. The last one to end leaves it zeroed for the next message.
struct LinkState {
    u64 opens_at;          // when the latency ends, set by the first block to start
    unsigned int moving;   // blocks that are sharing the link now
    unsigned int ended;
};

struct Buffer {
    u64 address;
    u64 bytes;
};

struct Message {
    LinkState* link;
    const unsigned char* noise;
    u64 buffer_count;
    double latency_ns;
    double link_ns;      // for all the bytes, at the link's bandwidth
    double channel_ns;   // for one block's share, at a channel's bandwidth
    Buffer buffers[MOST_BUFFERS];
};

// Wall time, not cycles: the SM clock moves with the load.
__device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Blocks that run together share the link's bandwidth, and none is faster than a channel.
// So a message whose blocks have to queue for SMs lasts longer than its link alone would make it.
__device__ void take_the_modelled_time(const Message& message) {
    LinkState* link = message.link;
    const u64 started = nanoseconds();
    const u64 proposal = started + (u64)message.latency_ns;
    const u64 earlier = atomicCAS(&link->opens_at, 0ull, proposal);
    atomicAdd(&link->moving, 1u);

    u64 counted_until = max(started, earlier ? earlier : proposal);
    while (nanoseconds() < counted_until) {}

    const float channel_ns = message.channel_ns;
    const float link_ns_per_block = message.link_ns / gridDim.x;
    double share_moved = channel_ns > 0 ? 0 : 1;
    while (share_moved < 1) {
        const unsigned int moving = *(volatile unsigned int*)&link->moving;
        const u64 now = nanoseconds();
        share_moved += (now - counted_until) / fmaxf(channel_ns, link_ns_per_block * moving);
        counted_until = now;
    }

    atomicSub(&link->moving, 1u);
    if (atomicInc(&link->ended, gridDim.x - 1) == gridDim.x - 1) link->opens_at = 0;
}

// A byte's noise depends on its address alone, so that 16-bit values stay whole at any alignment.
__device__ void write_noise(Buffer buffer, const unsigned char* __restrict__ noise, u64 writer, u64 writers) {
    const u64 VECTOR = sizeof(uint4);
    const int IN_FLIGHT = 4;
    const u64 end = buffer.address + buffer.bytes;
    const u64 aligned_start = min(end, (buffer.address + VECTOR - 1) / VECTOR * VECTOR);
    const u64 aligned_end = max(aligned_start, end / VECTOR * VECTOR);
    const u64 stride = writers * VECTOR;

    for (u64 first = aligned_start + writer * VECTOR; first < aligned_end; first += IN_FLIGHT * stride) {
        uint4 values[IN_FLIGHT];
        for (int i = 0; i < IN_FLIGHT; ++i) {
            values[i] = __ldcg((const uint4*)(noise + (first + i * stride) % NOISE_BYTES));
        }
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (first + i * stride < aligned_end) *(uint4*)(first + i * stride) = values[i];
        }
    }
    const u64 head = buffer.address + writer;
    const u64 tail = aligned_end + writer;
    if (head < aligned_start) *(unsigned char*)head = noise[head % NOISE_BYTES];
    if (tail < end) *(unsigned char*)tail = noise[tail % NOISE_BYTES];
}

// The first warp keeps time while the others write.
extern "C" __global__ void __launch_bounds__(THREADS) replay_message(const __grid_constant__ Message message) {
    const int WARP = 32;
    const u64 writers_per_block = THREADS - WARP;
    if (threadIdx.x == 0) {
        take_the_modelled_time(message);
    } else if (threadIdx.x >= WARP) {
        const u64 writer = blockIdx.x * writers_per_block + threadIdx.x - WARP;
        for (u64 i = 0; i < message.buffer_count; ++i) {
            write_noise(message.buffers[i], message.noise, writer, gridDim.x * writers_per_block);
        }
    }
    __syncthreads();
}
