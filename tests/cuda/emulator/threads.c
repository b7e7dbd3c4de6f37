/* Runs the threads of a grid one after another. `threads.h` is put in front of this file. */

#include <fenv.h>
#include <stdlib.h>
#include <string.h>

enum { WARP = 32, MOST_THREADS = 1024, SHARED_BYTES = 48 << 10 };

typedef int (*Kernel)(Thread *thread, void **arguments);

u32 ntid[3], ctaid[3], nctaid[3];
u8 shared[SHARED_BYTES] __attribute__((aligned(16)));
static Thread threads[MOST_THREADS];

/* Makes the threads that wait in this state ready. Returns whether there were any. */
static int release(int count, int state) {
    int found = 0;
    for (int i = 0; i < count; i++) {
        if (threads[i].state != state) continue;
        threads[i].state = READY;
        threads[i].shown = threads[i].offered;
        found = 1;
    }
    return found;
}

static int run_block(Kernel kernel, void **arguments, int count, int is_backwards) {
    for (int i = 0; i < count; i++) threads[i].state = READY, threads[i].resume = 0;
    do {
        for (int i = 0; i < count; i++) {
            Thread *thread = &threads[is_backwards ? count - 1 - i : i];
            if (thread->state == READY) thread->state = kernel(thread, arguments);
            if (thread->state == TRAPPED) return 0;
        }
    } while (release(count, AT_SHUFFLE) || release(count, AT_BARRIER));
    return 1;
}

/* `sizes` has the grid's and then the block's. Returns 0 if a thread trapped.
   Every other launch runs backwards, so a kernel that relies on an order of threads fails. */
int launch(Kernel kernel, void **arguments, u32 *sizes, int num_registers, int shared_bytes) {
    static int is_backwards;
    is_backwards = !is_backwards;
    memcpy(nctaid, sizes, sizeof nctaid);
    memcpy(ntid, sizes + 3, sizeof ntid);
    int count = ntid[0] * ntid[1] * ntid[2], is_well = 1;
    Register *registers = malloc(sizeof(Register) * num_registers * count);
    for (int i = 0; i < count; i++) {
        threads[i] = (Thread){
            .registers = registers + i * num_registers,
            .tid = {i % ntid[0], i / ntid[0] % ntid[1], i / ntid[0] / ntid[1]},
            .laneid = i % WARP,
        };
    }
    long blocks = (long)nctaid[0] * nctaid[1] * nctaid[2];
    for (long i = 0; i < blocks && is_well; i++) {
        long block = is_backwards ? blocks - 1 - i : i;
        ctaid[0] = block % nctaid[0];
        ctaid[1] = block / nctaid[0] % nctaid[1];
        ctaid[2] = block / nctaid[0] / nctaid[1];
        memset(shared, 0xff, shared_bytes); /* NaN, for whoever reads it unwritten */
        is_well = run_block(kernel, arguments, count, is_backwards);
    }
    free(registers);
    return is_well;
}

/* The rest are the instructions that do not fit in a line. */

u64 shuffled(Thread *thread, int mode, u32 operand, u32 limits, u64 *is_in_range) {
    int lane = thread->laneid, offset = operand & 31, segment = limits >> 8 & 31;
    int first = lane & segment, bound = first | (limits & 31 & ~segment);
    int sources[] = {
        [UP] = lane - offset,
        [DOWN] = lane + offset,
        [BFLY] = lane ^ offset,
        [IDX] = first | (offset & ~segment),
    };
    *is_in_range = mode == UP ? sources[mode] >= bound : sources[mode] <= bound;
    return thread[*is_in_range ? sources[mode] - lane : 0].shown;
}

u64 permuted(u32 low, u32 high, u32 selector) {
    u64 bytes = (u64)high << 32 | low, result = 0;
    for (int i = 0; i < 4; i++) {
        int choice = selector >> 4 * i & 15;
        s8 byte = bytes >> 8 * (choice & 7);
        result |= (u64)(u8)(choice & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

u64 saturated(double x, int is_signed, int width) {
    s128 highest = ((s128)1 << (width - is_signed)) - 1, lowest = is_signed ? -highest - 1 : 0;
    if (x != x) return width == 64 ? 1UL << 63 : 0;
    return x >= highest ? highest : x <= lowest ? lowest : (s128)x;
}

float flushed(float x) { return fabs(x) < 0x1p-126 ? copysign(0, x) : x; }

typedef union {
    u16 bits;
    _Float16 value;
} Half;

float from_f16(u64 bits) { return (Half){.bits = bits}.value; }
u64 to_f16(double x) { return (Half){.value = x}.bits; }
float from_bf16(u64 bits) { return (Register){.bits = bits << 16}.f32; }

u64 to_bf16(float x) {
    u32 bits = (Register){.f32 = x}.bits;
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Zero, minus or plus infinity, or the nearest, as in the modifiers rz, rm, rp and rn. */
void round_towards(char direction) {
    fesetround(direction == 'z'   ? FE_TOWARDZERO
               : direction == 'm' ? FE_DOWNWARD
               : direction == 'p' ? FE_UPWARD
                                  : FE_TONEAREST);
}
