// NumPy's PCG64, and distributions on top of it.

// An integer of 128 bits, which wraps around.
struct Wide {
    uint64 high, low;
    __device__ Wide times(Wide other, Wide plus) const {
        const uint64 bottom = low * other.low + plus.low;
        const uint64 top = __umul64hi(low, other.low) + high * other.low + low * other.high;
        return {top + plus.high + (bottom < plus.low), bottom};
    }
};

// Some steps of the sequence at once: `state * factor + term`.
struct Jump {
    Wide factor, term;
    __device__ Wide operator()(Wide state) const { return state.times(factor, term); }
    __device__ Jump then(Jump next) const { return {factor.times(next.factor, {0, 0}), next(term)}; }
    __device__ Jump repeated(uint64 count) const {
        Jump whole = {{0, 1}, {0, 0}};
        for (Jump power = *this; count; count /= 2, power = power.then(power))
            if (count % 2) whole = whole.then(power);
        return whole;
    }
};

__device__ inline float unit_float(uint32 bits) { return (bits >> 8) * 0x1p-24f; }
__device__ inline double unit_double(uint64 bits) { return (bits >> 11) * 0x1p-53; }

// Number `first` of the generator's outputs, and then every `stride`th one.
struct Stream {
    Wide state;
    Jump jump;

    // `words` has the state, the multiplier and the increment, each with its high half first.
    __device__ Stream(const Numbers<uint64, 6>& words, uint64 first, uint64 stride) {
        const Jump step = {{words[2], words[3]}, {words[4], words[5]}};
        state = step.repeated(first + 1)({words[0], words[1]});
        jump = step.repeated(stride);
    }

    __device__ uint64 bits() {
        const uint64 mixed = state.high ^ state.low, turn = state.high >> 58;
        state = jump(state);
        return mixed >> turn | mixed << (-turn & 63);
    }

    // Strictly between 0 and 1.
    __device__ double uniform() { return ((bits() >> 12) + 0.5) * 0x1p-52; }

    // By Box and Muller's method, in float32 or float64.
    __device__ float normal(float) {
        const uint64 both = bits();
        const float radius = sqrtf(-2 * logf(((both >> 24) + 1) * 0x1p-40f));
        return radius * cospif((both & 0xffffff) * 0x1p-23f);
    }
    __device__ double normal(double) {
        const double radius = sqrt(-2 * log(uniform()));
        return radius * cospi(2 * uniform());
    }

    // By Marsaglia and Tsang's method.
    __device__ double gamma(double alpha) {
        if (!(alpha > 0 && alpha < INFINITE)) return alpha < 0 ? NOT_A_NUMBER : fabs(alpha);
        const double boost = alpha < 1 ? pow(uniform(), 1 / alpha) : 1;
        const double d = (alpha < 1 ? alpha + 1 : alpha) - 1.0 / 3, c = rsqrt(9 * d);
        while (true) {
            const double z = normal(0.0), step = c * z;
            if (step <= -1) continue;
            const double growth = step * (3 + step * (3 + step));  // (1 + step) ** 3 - 1
            const double bound = z * z / 2 + d * (3 * log1p(step) - growth);
            if (log(uniform()) < bound) return boost * d * (1 + step) * (1 + step) * (1 + step);
        }
    }

    // By counting arrivals, or for larger rates by Hoermann's transformed rejection (PTRS).
    __device__ double poisson(double rate) {
        if (rate < 10) {
            double count = 0;
            for (double time = -log(uniform()); time < rate; time -= log(uniform())) count++;
            return count;
        }
        const double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b;
        const double scale = 1.1239 + 1.1328 / (b - 3.4), surely = 0.9277 - 3.6224 / (b - 2);
        while (true) {
            const double u = uniform() - 0.5, v = uniform(), margin = 0.5 - fabs(u);
            const double count = floor((2 * a / margin + b) * u + rate + 0.43);
            if (margin >= 0.07 && v <= surely) return count;
            if (count < 0 || (margin < 0.013 && v > margin)) continue;
            const double density = -rate + count * log(rate) - lgamma(count + 1);
            if (log(v * scale / (a / (margin * margin) + b)) <= density) return count;
        }
    }
};
