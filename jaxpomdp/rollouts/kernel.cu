// One thread takes one lane through a block of a tabular model: it samples forward, walks back, and adds into its own
// sums. The definition is in JAX: `loop.sample`, `envs/tabular.py`, `envs/episodes.py` and `learners/returns.py`.
// The file is both CUDA and C. `fused.py` defines the sizes in capitals, and gives the arrays in this order.

typedef unsigned int word;
typedef unsigned long long place;

#ifdef __CUDACC__
#define HELPER static __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS)
#define FOR_EACH(lane) const place lane = (place)blockIdx.x * THREADS + threadIdx.x; if (lane < LANES)
#else
#define HELPER static inline
#define KERNEL
#define FOR_EACH(lane) for (place lane = 0; lane < LANES; lane++)
#endif

#define IN(type, name) const type *__restrict__ name
#define OUT(type, name) type *__restrict__ name
#define AT(row) ((place)(row) * LANES + lane)
#define COLUMNS (HORIZONS + 3)

typedef struct { word left, right; } words;

HELPER words threefry(word key0, word key1, word left, word right) {
    const word keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu};
    const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    words x = {left + key0, right + key1};
#pragma unroll
    for (int done = 1; done <= 20; done++) {
        const int shift = rotations[(done - 1) % 8];
        x.left += x.right;
        x.right = (x.right << shift | x.right >> (32 - shift)) ^ x.left;
        if (done % 4 == 0) {
            x.left += keys[done / 4 % 3];
            x.right += keys[(done / 4 + 1) % 3] + done / 4;
        }
    }
    return x;
}

HELPER word scrambled(word bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    return bits ^ bits >> 16;
}

HELPER word draw(const word *cells, word handle, word bits, word row) {
    const word log_width = handle & 31, mask = (1u << log_width) - 1, first = (handle >> 5) + (row << log_width);
    const word cell = cells[first + (bits & mask)];
    return first + ((bits | mask) < (cell & ~mask) ? bits & mask : cell & mask);
}

KERNEL void block(
    IN(word, start), IN(word, cells), IN(word, onward), IN(word, seen), IN(float, pay),
    IN(word, handle2), IN(word, row2), IN(word, cells2), IN(word, message2), IN(float, pay2),
    IN(word, slots), IN(word, messages), IN(word, times), IN(word, key0), IN(word, key1), IN(word, low), IN(word, high),
    IN(float, edges), IN(float, discounts), IN(float, centre), IN(float, baseline), IN(float, passes),
    OUT(word, last), OUT(word, pairs), OUT(float, rewards), OUT(word, marks), OUT(float, first), OUT(float, sums)
) {
    FOR_EACH(lane) {
        word slot = slots[lane], message = messages[lane], time = times[lane];
        for (word step = 0; step < STEPS; step++) {
            const word count = low[lane] + step, carried = high[lane] + (count < step);
            const words bits = threefry(key0[lane], key1[lane], count, carried);
            const word more = scrambled(bits.left + scrambled(~bits.right));  // Dropped where it is unused.
            const float chance = (float)(bits.left >> 8) * (1.0f / 16777216);
            word action = 0;
            for (word left = ACTIONS; left > 1; left -= left / 2)
                action += chance >= edges[AT(message * ACTIONS + action + left / 2 - 1)] ? left / 2 : 0;
            pairs[AT(step)] = message * ACTIONS + action;

            slot = draw(cells, onward[slot], bits.right, action);
            word done = (seen[slot] & 3) > 0;
            message = TWO_TABLES ? message2[draw(cells2, handle2[slot], more, 0)] : seen[slot] >> MESSAGE_SHIFT;
            rewards[AT(step)] = TWO_TABLES ? pay2[row2[slot] * PAY_COLUMNS + message % PAY_COLUMNS] : pay[slot];
            if (EPISODIC) {
                const word mixed = scrambled(bits.right + scrambled(more));
                done |= mixed < CUT_BELOW || (TIME_LIMIT && time == TIME_LIMIT - 1);
                time = done ? 0 : time + 1;
                if (done) {
                    slot = draw(cells, start[0], more, 0);
                    message = TWO_TABLES ? message2[draw(cells2, handle2[slot], scrambled(~mixed), 0)]
                                         : seen[slot] >> MESSAGE_SHIFT;
                }
            }
            marks[AT(step)] = 2 * message + done;
        }
        last[AT(0)] = slot, last[AT(1)] = message, last[AT(2)] = time;

        for (word pair = 0; pair < MESSAGES * ACTIONS; pair++)
            for (int column = 0; column < COLUMNS; column++) sums[AT(pair) * COLUMNS + column] = 0;
        float decay[HORIZONS], later[HORIZONS];
#pragma unroll
        for (int h = 0; h < HORIZONS; h++) decay[h] = discounts[AT(h)], later[h] = baseline[AT(message)];
        float share = 1 / decay[HORIZONS - 1];
        for (word step = STEPS; step-- > 0;) {
            const word pair = pairs[AT(step)], mark = marks[AT(step)], stops = EPISODIC && mark % 2;
            const float reward = rewards[AT(step)] - centre[lane], passed = reward * passes[AT(pair)];
            const float ahead = baseline[AT(mark / 2)];
            float *row = sums + AT(pair) * COLUMNS;
#pragma unroll
            for (int h = 0; h < HORIZONS; h++) {
                const float tail = stops ? 0 : (1 - decay[h]) * ahead + decay[h] * later[h];
                row[h] += tail, later[h] = tail + (step ? passed : 0);
            }
            share = stops ? 0 : decay[HORIZONS - 1] * share;
            row[HORIZONS] += share, row[HORIZONS + 1] += reward, row[HORIZONS + 2] += 1;
        }
#pragma unroll
        for (int h = 0; h < COLUMNS; h++) first[lane * COLUMNS + h] = h < HORIZONS ? later[h] : h == HORIZONS ? share : 0;
    }
}
