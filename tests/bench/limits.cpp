// The machine's limits on THREADS threads, as JSON: bytes read a second, and multiply-adds a second
// on registers alone. support/timing.py builds it for this CPU.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
#if defined(__x86_64__)
#define REGISTER "v"
#else
#define REGISTER "w"
#endif

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef int32_t Words __attribute__((vector_size(WIDTH)));

constexpr size_t BYTES = 1 << 30, LINE = 64, STEPS = 4'000'000, SUMS = 12;

// Other work only ever slows a pass, so the best counts.
template <typename Work> double best_seconds(int threads, Work work) {
    double best = 1e9;
    for (int pass = 0; pass < 10; pass++) {
        auto began = std::chrono::steady_clock::now();
        std::vector<std::thread> running;
        for (int index = 0; index < threads; index++) running.emplace_back(work, index);
        for (auto& thread : running) thread.join();
        std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
        best = std::min(best, took.count());
    }
    return best;
}

double bandwidth(int threads, size_t streams) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    auto memory = static_cast<char*>(mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    // An odd number of lines, so that the streams use different cache sets.
    size_t length = ((BYTES / threads / streams / LINE - 2) | 1) * LINE;
    double seconds = best_seconds(threads, [&](int index) {
        uint64_t total = 0;
        for (size_t at = 0; at < length; at += LINE) {
            for (size_t stream = 0; stream < streams; stream++) {
                char* line = memory + (index * streams + stream) * length + at;
                __builtin_prefetch(line + 8 * LINE);
                total += *reinterpret_cast<uint64_t*>(line);
            }
        }
        asm volatile("" : : "r"(total));
    });
    munmap(memory, BYTES);
    return threads * streams * length / seconds;
}

// `step` does `per_step` multiply-adds into its sum.
template <typename Vector, typename Step> double rate(int threads, int per_step, Step step) {
    double seconds = best_seconds(threads, [&](int) {
        Vector sums[SUMS] = {}, operand = {};
        for (size_t count = 0; count < STEPS; count++) {
#pragma GCC unroll 12
            for (auto& sum : sums) {
                asm volatile("" : "+" REGISTER(operand));
                step(sum, operand);
                asm volatile("" : "+" REGISTER(sum));
            }
        }
    });
    return double(threads) * STEPS * SUMS * per_step / seconds;
}

void add_bytes(Words& sum, Words bytes) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(bytes));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(bytes));
#elif defined(__AVX2__)
    Words products;
    asm("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(bytes));
#elif defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(bytes));
#else
#error "this CPU has no dot product of bytes"
#endif
}

int main(int, char** arguments) {
    int threads = atoi(arguments[1]);
    double floats = rate<Floats>(threads, WIDTH / 4, [](Floats& sum, Floats x) { sum += x * x; });
    double bytes = rate<Words>(threads, WIDTH, [](Words& sum, Words x) { add_bytes(sum, x); });
    // Most CPUs need several streams a thread, but a Zen 5 reads one fastest.
    double read = std::max(bandwidth(threads, 1), bandwidth(threads, 8));
    printf("{\"bandwidth\": %g, \"float32\": %g, \"int8\": %g}\n", read, floats, bytes);
}
