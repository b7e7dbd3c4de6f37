// What every kernel's source starts with. It includes no header, which keeps NVRTC fast.

#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

// The 16-bit floats only store numbers. All arithmetic converts them to float.
struct float16 {
    uint16 bits;
    __device__ float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ float16(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
    __device__ operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct bfloat16 {
    uint16 bits;
    __device__ bfloat16(float x) {
        const uint32 whole = __float_as_uint(x), is_odd = whole >> 16 & 1;
        bits = x != x ? 0x7fc0 : (whole + 0x7fff + is_odd) >> 16;
    }
    __device__ operator float() const { return __uint_as_float((uint32)bits << 16); }
};

// Numbers that come with the launch, so that nothing is uploaded for them.
template <typename Type, int count> struct Numbers {
    Type items[count];
    __device__ Type operator[](int i) const { return items[i]; }
};

template <typename To, typename From> __device__ inline To same_bits(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

// The value of the thread whose number differs in this one bit. The whole block must call it.
template <typename Type> __device__ __forceinline__ Type partner(Type value, int bit) {
    if (bit < 32) return __shfl_xor_sync(0xffffffffu, value, bit);
    __shared__ Type values[THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values[threadIdx.x ^ bit];
}
