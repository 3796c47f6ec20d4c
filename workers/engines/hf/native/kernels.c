// The kernels of a fused decoder in bfloat16. Tensors are contiguous, and sums are in float32.
//
// They are built around one instruction of AVX-512, which multiplies sixteen pairs of neighbouring
// numbers with sixteen others. Elsewhere they compile too, and are right but slow.

#include <omp.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(2)))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// A block of a product is HEIGHT rows of WIDTH vectors, which with its inputs fill the registers.
enum { LANES = 16, WIDTH = 3, HEIGHT = 8, COLUMNS = WIDTH * LANES };
enum { KEYS = 64, LARGEST_HEAD = 256 };
// Below this many numbers, sharing a small kernel among threads costs more than it saves.
enum { WORTH_SHARING = 1 << 14 };

typedef uint16_t bfloat;
typedef uint32_t pair;
typedef VECTOR(bfloat) bfloats;
typedef VECTOR(pair) pairs;
typedef VECTOR(int32_t) ints;
typedef VECTOR(float) floats;

static const float LOG2_E = 1.44269504f;
// Finite, so that a query which has seen no key yet subtracts no infinity from another.
static const float LOWEST = -1e30f;

// Arithmetic

INLINE floats splat(float value) { return value - (floats){}; }

INLINE floats choose(ints is_first, floats first, floats second) {
    return (floats)((is_first & (ints)first) | (~is_first & (ints)second));
}

INLINE pairs widen(const bfloat *source) {
    return __builtin_convertvector(*(const bfloats *)source, pairs);
}

// Rounds to the nearest bfloat16, and a tie to the even one.
INLINE pairs narrow(floats values) {
    pairs bits = (pairs)values;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE floats load(const bfloat *source) { return (floats)(widen(source) << 16); }

INLINE void store(bfloat *target, floats values) {
    *(bfloats *)target = __builtin_convertvector(narrow(values), bfloats);
}

// Good to six digits. It is 0 far below -126, and keeps a NaN.
INLINE floats power_of_two(floats x) {
    const float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
    x = choose(x < -127, splat(-127), choose(x > 127, splat(127), x));
    floats rounded = x + ROUNDER;
    floats rest = (x - (rounded - ROUNDER)) * (1 / LOG2_E);
    floats series = 1 + rest * (1.f / 5);
    UNROLLED for (int term = 4; term > 0; term--) series = 1 + series * rest * (1.f / term);
    return series * (floats)(((pairs)rounded + 127) << 23);
}

INLINE floats dot(floats total, pairs left, pairs right) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(total, (__m512bh)left, (__m512bh)right);
#else
    total += (floats)(left & 0xffff0000) * (floats)(right & 0xffff0000);
    return total + (floats)(left << 16) * (floats)(right << 16);
#endif
}

// Memory to fetch during a product: this many lines of the cache for each step of its depth.
typedef struct {
    const char *next;
    int lines;
} Prefetch;

// Adds left @ panel to a block. `rows` and `vectors` must be constants, to keep it in registers.
INLINE void multiply(floats block[][WIDTH], int rows, int vectors, const pair *left,
                     long row_stride, long depth_stride, const pairs panel[][WIDTH], long depth,
                     Prefetch *prefetch) {
    floats totals[HEIGHT][WIDTH];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) totals[r][v] = block[r][v];
    const char *next = prefetch ? prefetch->next : 0;
    int lines = prefetch ? prefetch->lines : 0;
    for (long k = 0; k < depth; k++) {
        for (int line = 0; line < lines; line++, next += 64) __builtin_prefetch(next, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) {
            pairs input = left[r * row_stride + k * depth_stride] + (pairs){};
            UNROLLED for (int v = 0; v < vectors; v++)
                totals[r][v] = dot(totals[r][v], input, panel[k][v]);
        }
    }
    if (prefetch) prefetch->next = next;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) block[r][v] = totals[r][v];
}

// Linear layers

// Writes up to HEIGHT rows of a panel's columns.
static void linear_block(const pair *inputs, int rows, const pairs panel[][WIDTH], long depth,
                         const floats *bias, Prefetch *prefetch, bfloat *out, long stride,
                         int columns) {
    _Alignas(64) floats block[HEIGHT][WIDTH];
    for (int r = 0; r < rows; r++) memcpy(block[r], bias, sizeof block[r]);
#define CASE(n) case n: multiply(block, n, WIDTH, inputs, depth, 1, panel, depth, prefetch); break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
    for (int r = 0; r < rows; r++) {
        bfloat rounded[COLUMNS];
        bfloat *target = columns == COLUMNS ? out + r * stride : rounded;
        for (int v = 0; v < WIDTH; v++) store(target + v * LANES, block[r][v]);
        if (columns < COLUMNS) memcpy(out + r * stride, rounded, columns * sizeof(bfloat));
    }
}

// `weights` is [panels, depth, COLUMNS] in pairs, and `bias` is padded to whole panels.
void linear(const pair *inputs, const pairs weights[][WIDTH], const floats *bias, bfloat *out,
            long rows, long columns, long depth) {
    long panels = (columns + COLUMNS - 1) / COLUMNS;
    long passes = (rows + HEIGHT - 1) / HEIGHT;
#pragma omp parallel
    {
        long first = panels * omp_get_thread_num() / omp_get_num_threads();
        long end = panels * (omp_get_thread_num() + 1) / omp_get_num_threads();
        for (long number = first; number < end; number++) {
            // The passes over one panel fetch the next, so that reading and arithmetic overlap.
            Prefetch prefetch = {(const char *)weights[(number + 1) * depth]};
            long lines_left = number + 1 < end ? WIDTH : 0;
            for (long pass = 0; pass < passes; pass++) {
                prefetch.lines = (lines_left + passes - pass - 1) / (passes - pass);
                lines_left -= prefetch.lines;
                long row = pass * HEIGHT;
                linear_block(inputs + row * depth, MIN(rows - row, HEIGHT),
                             weights + number * depth, depth, bias + number * WIDTH, &prefetch,
                             out + row * columns + number * COLUMNS, columns,
                             MIN(columns - number * COLUMNS, COLUMNS));
            }
        }
    }
}

// Between the products. Every size is a multiple of LANES, and so is half of a head's.

INLINE void normalize(const bfloat *row, const bfloat *weight, bfloat *out, long size,
                      float epsilon) {
    floats squares = {};
    for (long i = 0; i < size; i += LANES) squares += load(row + i) * load(row + i);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    float scale = 1 / __builtin_sqrtf(sum / size + epsilon);
    for (long i = 0; i < size; i += LANES) store(out + i, load(row + i) * scale * load(weight + i));
}

void add_and_norm(bfloat *hidden, const bfloat *update, const bfloat *weight, bfloat *out,
                  long rows, long size, float update_scale, float epsilon) {
#pragma omp parallel for if (rows * size > WORTH_SHARING)
    for (long row = 0; row < rows; row++) {
        for (long i = row * size; update && i < (row + 1) * size; i += LANES)
            store(hidden + i, load(hidden + i) + load(update + i) * update_scale);
        normalize(hidden + row * size, weight, out + row * size, size, epsilon);
    }
}

void silu_gate(const bfloat *gate_up, bfloat *out, long rows, long size) {
#pragma omp parallel for if (rows * size > WORTH_SHARING)
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < size; i += LANES) {
            floats gate = load(gate_up + 2 * row * size + i);
            floats up = load(gate_up + (2 * row + 1) * size + i);
            store(out + row * size + i, gate / (1 + power_of_two(-gate * LOG2_E)) * up);
        }
}

// A token's heads are its queries, then its keys and then its values. The norms may be null.
void rotate_and_store(bfloat *heads, const bfloat *cos, const bfloat *sin, const bfloat *query_norm,
                      const bfloat *key_norm, const long *slots, bfloat *queries, bfloat *keys,
                      bfloat *values, long tokens, long query_heads, long key_heads, long size,
                      float epsilon) {
    long half = size / 2;
#pragma omp parallel for if (tokens * query_heads * size > WORTH_SHARING)
    for (long token = 0; token < tokens; token++) {
        bfloat *head = heads + token * (query_heads + 2 * key_heads) * size;
        long cached = slots[token] * key_heads * size;
        for (long number = 0; number < query_heads + key_heads; number++, head += size) {
            int is_query = number < query_heads;
            bfloat *target = is_query ? queries + (token * query_heads + number) * size
                                      : keys + cached + (number - query_heads) * size;
            if (query_norm) normalize(head, is_query ? query_norm : key_norm, head, size, epsilon);
            for (long i = 0; i < half; i += LANES) {
                floats first = load(head + i), second = load(head + half + i);
                floats c = load(cos + token * size + i), s = load(sin + token * size + i);
                store(target + i, first * c - second * s);
                store(target + half + i, second * c + first * s);
            }
        }
        memcpy(values + cached, head, key_heads * size * sizeof(bfloat));
    }
}

// Attention
//
// A tile's queries for one key head lie side by side in the lanes, as a panel's columns do. So both
// products are `multiply`, and the running softmax needs no sum across lanes.

typedef struct {
    const bfloat *keys, *values;  // Of this key head, in the first slot.
    const long *block_table;
    long block_size, slot_stride, size;
} Cache;

// Finds up to KEYS positions in the cache, and starts to fetch them. Returns how many there are.
INLINE long locate(const Cache *cache, long start, long end, long *offsets) {
    long count = MIN(end - start, KEYS);
    long block = start / cache->block_size, place = start % cache->block_size;
    for (long n = 0; n < count; n++) {
        offsets[n] = (cache->block_table[block] * cache->block_size + place) * cache->slot_stride;
        for (long i = 0; i < cache->size; i += 2 * LANES) {
            __builtin_prefetch(cache->keys + offsets[n] + i, 0, 2);
            __builtin_prefetch(cache->values + offsets[n] + i, 0, 2);
        }
        if (++place == cache->block_size) block++, place = 0;
    }
    return count;
}

// Copies the keys, and the values in pairs of neighbouring positions. Zeros fill the last block.
INLINE void gather(const Cache *cache, const long *offsets, long count,
                   pair keys[][LARGEST_HEAD / 2], pair values[][LARGEST_HEAD]) {
    long size = cache->size;
    for (long n = 0; n < count; n++)
        for (long i = 0; i < size / 2; i += LANES)
            *(pairs *)&keys[n][i] = *(const pairs *)(cache->keys + offsets[n] + 2 * i);
    for (long n = count; n % HEIGHT; n++) memset(keys[n], 0, size * sizeof(bfloat));
    for (long n = 0; n < count; n += 2)
        for (long i = 0; i < size; i += LANES) {
            pairs second = n + 1 < count ? widen(cache->values + offsets[n + 1] + i) : (pairs){};
            *(pairs *)&values[n / 2][i] = widen(cache->values + offsets[n] + i) | second << 16;
        }
}

// Each lane's query sees the positions from its `first` to its `last`.
INLINE void attend_lanes(int vectors, const Cache *cache, const pairs queries[][WIDTH],
                         const ints *first, const ints *last, long begin, long end, float scale,
                         floats output[][WIDTH]) {
    _Alignas(64) pair keys[KEYS][LARGEST_HEAD / 2], values[KEYS / 2][LARGEST_HEAD];
    long offsets[KEYS], next_count = locate(cache, begin, end, offsets);
    floats top[WIDTH], total[WIDTH] = {};
    for (int v = 0; v < vectors; v++) top[v] = splat(LOWEST);
    memset(output, 0, cache->size * sizeof output[0]);

    for (long start = begin; start < end; start += KEYS) {
        long count = next_count, even = count + count % 2;
        gather(cache, offsets, count, keys, values);
        next_count = locate(cache, start + KEYS, end, offsets);
        _Alignas(64) floats scores[KEYS][WIDTH];
        for (long n = 0; n < KEYS; n++)
            for (int v = 0; v < vectors; v++) scores[n][v] = splat(0);
        for (long n = 0; n < count; n += HEIGHT)
            multiply(scores + n, HEIGHT, vectors, keys[n], LARGEST_HEAD / 2, 1, queries,
                     cache->size / 2, 0);

        _Alignas(64) pairs weights[KEYS / 2][WIDTH];
        for (int v = 0; v < vectors; v++) {
            floats new_top = top[v];
            for (long n = 0; n < even; n++) {
                int32_t place = start + n;
                ints is_visible = (first[v] <= place) & (last[v] >= place);
                scores[n][v] = choose(is_visible, scores[n][v] * scale, splat(2 * LOWEST));
                new_top = choose(scores[n][v] > new_top, scores[n][v], new_top);
            }
            floats fade = power_of_two(top[v] - new_top);
            top[v] = new_top;
            total[v] *= fade;
            for (long i = 0; i < cache->size; i++) output[i][v] *= fade;
            for (long n = 0; n < even; n += 2) {
                floats one = power_of_two(scores[n][v] - new_top);
                floats other = power_of_two(scores[n + 1][v] - new_top);
                total[v] += one + other;
                weights[n / 2][v] = narrow(one) | narrow(other) << 16;
            }
        }
        for (long i = 0; i < cache->size; i += HEIGHT)
            multiply(output + i, HEIGHT, vectors, &values[0][i], 1, LARGEST_HEAD, weights,
                     even / 2, 0);
    }
    for (int v = 0; v < vectors; v++) {
        floats share = 1 / total[v];
        for (long i = 0; i < cache->size; i++) output[i][v] *= share;
    }
}

// A tile is its first row, its tokens and its table's start. It has at most COLUMNS queries.
void attend(const bfloat *queries, const bfloat *keys, const bfloat *values, bfloat *out,
            const long tiles[][3], const long *block_tables, const long *positions,
            const long *last_visible, long tile_count, long key_heads, long group, long size,
            long block_size, long window, float scale) {
    // A tile's key heads are neighbours in memory, so one thread takes them all if tiles abound.
    long together = tile_count >= 4 * omp_get_max_threads() ? key_heads : 1;
#pragma omp parallel for schedule(dynamic, together)
    for (long item = 0; item < tile_count * key_heads; item++) {
        const long *tile = tiles[item / key_heads];
        long key_head = item % key_heads, columns = tile[1] * group;
        Cache cache = {keys + key_head * size, values + key_head * size, block_tables + tile[2],
                       block_size, key_heads * size, size};

        _Alignas(64) pairs panel[LARGEST_HEAD / 2][WIDTH];
        ints first[WIDTH] = {}, last[WIDTH] = {};
        long rows[COLUMNS], end = 0;
        memset(panel, 0, size / 2 * sizeof panel[0]);
        for (long c = 0; c < columns; c++) {
            long token = tile[0] + c / group;
            rows[c] = (token * key_heads + key_head) * group + c % group;
            const pair *query = (const pair *)(queries + rows[c] * size);
            for (long i = 0; i < size / 2; i++) ((pair *)panel[i])[c] = query[i];
            long passed = window ? positions[token] - window + 1 : 0;
            ((int32_t *)first)[c] = passed > 0 ? passed : 0;
            ((int32_t *)last)[c] = last_visible[token];
            end = last_visible[token] < end ? end : last_visible[token] + 1;
        }

        _Alignas(64) floats output[LARGEST_HEAD][WIDTH];
        long begin = first[0][0];
        if (columns <= LANES)
            attend_lanes(1, &cache, panel, first, last, begin, end, scale * LOG2_E, output);
        else
            attend_lanes(WIDTH, &cache, panel, first, last, begin, end, scale * LOG2_E, output);
        for (long c = 0; c < columns; c++)
            for (long i = 0; i < size; i += LANES) {
                floats own;
                for (int lane = 0; lane < LANES; lane++) own[lane] = ((float *)output[i + lane])[c];
                store(out + rows[c] * size + i, own);
            }
    }
}
