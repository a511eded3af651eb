// A rank's part of a weight, against picking its elements one by one.
#include "loaders/write/stream.h"

#include "tests/unit/fixture.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_DIMS = 4 };

static uint64_t padded_row(const osh_weight *weight, int64_t length) {
    uint64_t bits = (uint64_t)(length * osh_dtype_bits(weight->type));
    return weight->rows_in_bytes ? (bits + 7) / 8 * 8 : bits;
}

static void fill(osh_weight *weight) {
    int64_t row = weight->rank ? weight->dims[weight->rank - 1] : 1;
    weight->size = row ? ((uint64_t)(osh_weight_elements(weight) / row) * padded_row(weight, row) + 7) / 8 : 0;
    uint8_t *bytes = OSH_NEW(arena, uint8_t, weight->size);
    for (size_t i = 0; i < weight->size; i++)
        bytes[i] = (uint8_t)draw(256);
    weight->bytes = bytes;
}

static osh_runs random_runs(int64_t size) {
    osh_runs runs = {0};
    bool whole = !draw(3);
    for (int64_t at = whole ? 0 : draw(3), length; at < size; at += length + 1 + draw(3)) {
        length = whole ? size : 1 + draw(size - at);
        OSH_PUSH(arena, &runs, (osh_run){at, length});
    }
    return runs;
}

static bool bit(const uint8_t *bytes, uint64_t at) {
    return bytes[at / 8] >> at % 8 & 1;
}

// Compares the elements under the source row `row` of dimension `dim`, and returns the next position in the part.
static uint64_t compare(const osh_weight *weight, const osh_runs *runs, int dim, int64_t row, const uint8_t *part,
                        uint64_t at) {
    uint64_t bits = (uint64_t)osh_dtype_bits(weight->type);
    bool innermost = dim == weight->rank - 1;
    OSH_EACH (run, runs[dim]) {
        for (int64_t i = run->begin; i < run->begin + run->length; i++) {
            if (!innermost)
                at = compare(weight, runs, dim + 1, row * weight->dims[dim] + i, part, at);
            uint64_t from = (uint64_t)row * padded_row(weight, weight->dims[dim]) + (uint64_t)i * bits;
            for (uint64_t b = 0; innermost && b < bits; b++, at++)
                if (bit(part, at) != bit(weight->bytes, from + b))
                    ck_abort_msg("bit %d of the part is wrong", (int)at);
        }
    }
    return innermost && weight->rows_in_bytes ? (at + 7) / 8 * 8 : at;
}

START_TEST(any_runs_gather_in_any_ranges) {
    static const osh_dtype types[] = {OSH_UINT2, OSH_INT4, OSH_UINT8, OSH_FLOAT16, OSH_COMPLEX128};
    for (int seed = 0; seed < 5000; seed++) {
        draws = (uint64_t)seed << 32;
        int64_t dims[MOST_DIMS];
        osh_runs runs[MOST_DIMS];
        osh_weight weight = {types[draw(OSH_COUNT(types))], 1 + draw(MOST_DIMS), dims};
        weight.rows_in_bytes = osh_dtype_bits(weight.type) < 8 && draw(2);
        for (int i = 0; i < weight.rank; i++) {
            dims[i] = draw(i == weight.rank - 1 ? 20 : 6);
            runs[i] = random_runs(dims[i]);
        }
        fill(&weight);
        osh_part part = osh_part_new(arena, &weight, runs);
        uint8_t *bytes = OSH_NEW(arena, uint8_t, part.size);
        for (size_t begin = 0, end; begin < part.size; begin = end) {
            end = begin + 1 + (size_t)draw((int64_t)(part.size - begin));
            osh_part_gather(&part, begin, end, bytes + begin);
        }
        ck_assert_uint_eq((compare(&weight, runs, 0, 0, bytes, 0) + 7) / 8, part.size);
    }
}
END_TEST

// Large enough for several slices and both threads.
START_TEST(streaming_matches_gathering) {
    enum { ROWS = 3001, COLUMNS = 6007, PARTS = 4 };
    osh_weight weight = {OSH_UINT8, 2, (int64_t[]){ROWS, COLUMNS}};
    fill(&weight);
    osh_run runs[PARTS][2] = {
        {{0, ROWS}, {0, COLUMNS}}, {{7, 2900}, {0, COLUMNS}}, {{0, ROWS}, {11, 3000}}, {{1500, 1}, {5, 9}}};
    char path[] = "/tmp/onnxshard-parts-XXXXXX";
    int file = mkstemp(path);
    osh_copy_task transfers[PARTS];
    uint64_t offset = 0;
    for (int i = 0; i < PARTS; i++) {
        osh_runs held[] = {{&runs[i][0], 1}, {&runs[i][1], 1}};
        transfers[i] = (osh_copy_task){osh_part_new(arena, &weight, held), path, offset};
        offset += transfers[i].part.size;
    }
    int error = osh_stream(arena, AT_FDCWD, transfers, PARTS, NULL, &(uint64_t){0});
    unlink(path);
    ck_assert_int_eq(error, 0);
    for (const osh_copy_task *transfer = transfers; transfer < transfers + PARTS; transfer++) {
        size_t size = transfer->part.size;
        uint8_t *expected = OSH_NEW(arena, uint8_t, size), *found = OSH_NEW(arena, uint8_t, size);
        osh_part_gather(&transfer->part, 0, size, expected);
        ck_assert_int_eq(pread(file, found, size, (off_t)transfer->offset), size);
        ck_assert(!memcmp(expected, found, size));
    }
    close(file);
}
END_TEST

int main(void) {
    return RUN_TESTS(cases_with_arena(), 60, any_runs_gather_in_any_ranges, streaming_matches_gathering);
}
