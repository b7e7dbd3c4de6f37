/* What a translated kernel sees. It includes no other header, which keeps gcc fast. */

typedef unsigned char u8, b8, pred;
typedef unsigned short u16, b16;
typedef unsigned int u32, b32;
typedef unsigned long u64, b64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;
typedef unsigned __int128 u128;

typedef union {
    u64 bits;
    float f32;
    double f64;
} Register;

enum { READY, AT_BARRIER, AT_SHUFFLE, FINISHED, TRAPPED };
enum { UP, DOWN, BFLY, IDX };

/* A kernel returns at each barrier and shuffle, and goes on at `resume` when it is called again. */
typedef struct {
    Register *registers;
    void *resume;
    u32 tid[3], laneid, state, carry;
    u64 offered, shown; /* to a shuffle: the second is what the other lanes read */
} Thread;

extern u32 ntid[3], ctaid[3], nctaid[3];
extern u8 shared[];

u64 shuffled(Thread *thread, int mode, u32 operand, u32 limits, u64 *is_in_range);
u64 permuted(u32 low, u32 high, u32 selector);
u64 saturated(double x, int is_signed, int width);
float flushed(float x), from_f16(u64 bits), from_bf16(u64 bits);
u64 to_f16(double x), to_bf16(float x);
void round_towards(char direction);

float fmaf(float, float, float);
double fma(double, double, double), fmin(double, double), fmax(double, double);
double copysign(double, double), fabs(double), sqrt(double), exp2(double), log2(double);
double sin(double), cos(double), tanh(double);
double floor(double), ceil(double), trunc(double), rint(double);
