// The model is the only judge of a sample: each round tries sizes until it accepts some, and then finds how large
// its integers may be.
#include "tools/samples.h"

#include "runtime/session/datum.h"
#include "support/map.h"
#include "support/text.h"
#include "tools/sample_sizes.h"

#include <inttypes.h>
#include <string.h>

enum {
    MOST_ELEMENTS = 1 << 26, // in one input
    LARGEST_INDEX = 1 << 20, // integers that may be this large are no indices,
    PLAIN_INTEGERS = 100,    // and stay below this
    SHAPE_LIKE = 8,          // so few integers may be a shape or a trip count,
    SHAPE_LIKE_INTEGERS = 5, // and stay below this
    SEQUENCE_LENGTH = 3,
    POSITIVE_ROUND = 2, // whose floats suit a logarithm or a root
};

// Integers are drawn from [least, end).
typedef struct interval {
    int64_t least, end;
} interval;

typedef struct input {
    const osh_value_info *port;
    int rank;
    int *symbols; // by dimension; -1 for a fixed size
    bool is_mask;
    interval integers;
} input;

struct osh_sampler {
    osh_arena *arena;
    const osh_ort_session *program;
    osh_sample_dims symbols;
    OSH_LIST(input) inputs;
    bool has_past;
    int round, accepted;
    osh_map tried; // labels
    const char *refusal;
    osh_arena *attempt; // owns the sample
    osh_sample sample;
};

static void add_input(osh_sampler *sampler, const osh_value_info *port, bool is_state) {
    osh_arena *arena = sampler->arena;
    input added = {port, port->rank < 0 ? 2 : port->rank, .is_mask = strcasestr(port->name, "mask"),
                   .integers = {1, 2}};
    added.symbols = OSH_NEW(arena, int, added.rank);
    for (int d = 0; d < added.rank; d++) {
        added.symbols[d] = -1;
        if (port->has_default || (port->rank >= 0 && port->sizes[d] >= 0))
            continue;
        const char *name =
            port->rank >= 0 && port->names[d] ? port->names[d] : osh_format(arena, "%s[%d]", port->name, d);
        if (osh_find_sample_dim(&sampler->symbols, name, strlen(name)) < 0)
            OSH_PUSH(arena, &sampler->symbols, (osh_sample_dim){name, .is_past = true, .masks_only = true});
        added.symbols[d] = osh_find_sample_dim(&sampler->symbols, name, strlen(name));
        osh_sample_dim *dimension = &sampler->symbols.items[added.symbols[d]];
        dimension->leads |= !d;
        dimension->is_past &= d && (is_state || strcasestr(port->name, "past"));
        dimension->masks_only &= added.is_mask;
    }
    OSH_PUSH(arena, &sampler->inputs, added);
}

osh_sampler *osh_sampler_new(osh_arena *arena, const osh_ort_session *program, const bool *is_state) {
    osh_sampler *sampler = OSH_NEW(arena, osh_sampler, 1);
    sampler->arena = arena;
    sampler->program = program;
    for (int i = 0; i < program->inputs.count; i++)
        add_input(sampler, &program->inputs.items[i], is_state[i]);
    OSH_EACH (dimension, sampler->symbols)
        sampler->has_past |= dimension->is_past;
    return sampler;
}

static const char *label_sizes(const osh_sampler *sampler) {
    osh_text label = {.arena = sampler->arena};
    OSH_EACH (dimension, sampler->symbols)
        osh_append(&label, "%s%s=%" PRId64, label.length ? ", " : "", dimension->name, dimension->size);
    return label.length ? label.bytes : osh_format(sampler->arena, "random inputs %d", sampler->round + 1);
}

static bool is_integer(osh_dtype type) {
    return osh_dtype_is_ordinary(type) && !osh_dtype_is_float(type) && type != OSH_BOOL;
}

// Later rows end in padding. With a past there is none, since kernels then read lengths off the mask unchecked.
static bool mask_bit(const osh_sampler *sampler, const osh_datum *tensor, size_t i) {
    size_t length = tensor->count ? (size_t)tensor->shape[tensor->count - 1] : 1;
    return sampler->has_past || i % length < length - i / length % length;
}

static void store(const osh_sampler *sampler, const input *source, osh_datum *tensor, size_t i, uint64_t random) {
    static const char *const words[] = {"a", "b", "one", "two", "1", "2"};
    void *data = (void *)tensor->data;
    double unit = (double)(random >> 11) * 0x1p-53;
    double real = sampler->round == POSITIVE_ROUND ? 0.1 + 0.9 * unit : 2 * unit - 1;
    interval range = source->integers;
    int64_t integer = i ? range.least + (int64_t)(random % (uint64_t)(range.end - range.least)) : range.end - 1;
    if (source->is_mask)
        real = (double)(integer = mask_bit(sampler, tensor, i));
    size_t size = (size_t)osh_dtype_bits(tensor->type) / 8;
    if (tensor->type == OSH_FLOAT32)
        ((float *)data)[i] = (float)real;
    else if (tensor->type == OSH_FLOAT64)
        ((double *)data)[i] = real;
    else if (tensor->type == OSH_FLOAT16)
        ((_Float16 *)data)[i] = (_Float16)real;
    else if (tensor->type == OSH_BFLOAT16)
        ((uint16_t *)data)[i] = osh_to_bfloat16((float)real);
    else if (tensor->type == OSH_STRING)
        ((const char **)data)[i] = words[random % OSH_COUNT(words)];
    else if (tensor->type == OSH_BOOL)
        ((bool *)data)[i] = source->is_mask ? integer != 0 : (random & 1) != 0;
    else if (is_integer(tensor->type))
        memcpy((char *)data + i * size, &integer, size);
    else // finite in every small type
        ((uint8_t *)data)[i * (size_t)osh_dtype_bits(tensor->type) / 8] = random & 0x37;
}

static osh_datum make_tensor(const osh_sampler *sampler, const input *source, uint64_t seed) {
    osh_arena *arena = sampler->attempt;
    int64_t *shape = OSH_NEW(arena, int64_t, source->rank);
    for (int d = 0; d < source->rank; d++)
        shape[d] = source->symbols[d] < 0 ? source->port->sizes[d] : sampler->symbols.items[source->symbols[d]].size;
    size_t count = osh_datum_elements(arena, &(osh_datum){OSH_DATUM_TENSOR, .count = source->rank, .shape = shape});
    if (count > MOST_ELEMENTS)
        osh_fail(arena, "input '%s' is too large to make up", source->port->name);
    osh_datum tensor = osh_datum_tensor(arena, source->port->type, shape, source->rank);
    for (size_t i = 0; i < count; i++)
        store(sampler, source, &tensor, i, osh_mix(osh_mix(seed) + i));
    return tensor;
}

static void make_and_run(void *data) {
    osh_sampler *sampler = data;
    osh_arena *arena = sampler->attempt;
    osh_datum *inputs = OSH_NEW(arena, osh_datum, sampler->inputs.count);
    for (int i = 0; i < sampler->inputs.count; i++) {
        const input *source = &sampler->inputs.items[i];
        if (source->port->has_default)
            continue;
        if (!source->port->type)
            osh_fail(arena, "input '%s' has a type that cannot be made up", source->port->name);
        int count = source->port->kind == OSH_DATUM_SEQUENCE ? SEQUENCE_LENGTH : 1;
        osh_datum *items = OSH_NEW(arena, osh_datum, count);
        for (int k = 0; k < count; k++)
            items[k] = make_tensor(sampler, source,
                                   ((uint64_t)i * OSH_SAMPLE_ROUNDS + (uint64_t)sampler->round) * 8 + (uint64_t)k);
        inputs[i] = source->port->kind == OSH_DATUM_SEQUENCE ? osh_datum_sequence(items, count) : items[0];
    }
    sampler->sample.inputs = inputs;
    sampler->sample.expected = osh_ort_session_run(arena, sampler->program, inputs);
}

// On success the sample is replaced.
static bool accepts(osh_sampler *sampler, osh_arena *arena) {
    osh_arena *previous = sampler->attempt;
    osh_sample sample = sampler->sample;
    sampler->attempt = osh_arena_child(arena);
    const char *refusal = osh_try(arena, make_and_run, sampler);
    osh_arena_free(refusal ? sampler->attempt : previous);
    if (refusal) {
        if (!sampler->refusal)
            sampler->refusal = osh_format(sampler->arena, "with %s: %s", sample.label, refusal);
        sampler->attempt = previous;
        sampler->sample = sample;
    }
    return !refusal;
}

static bool accepts_integers(osh_sampler *sampler, osh_arena *arena, input *source, interval integers) {
    interval before = source->integers;
    source->integers = integers;
    bool accepted = accepts(sampler, arena);
    source->integers = accepted ? integers : before;
    return accepted;
}

static bool is_shape_like(const input *source) {
    return !source->rank || (source->rank == 1 && source->symbols[0] < 0 && source->port->sizes[0] <= SHAPE_LIKE);
}

// Finds the whole range of an index by bisection, so that every rank's share of a table is looked up. What is no index
// avoids 0, since it may be a divisor.
static void widen(osh_sampler *sampler, osh_arena *arena, input *source) {
    int64_t good = 0, bad = is_shape_like(source) ? SHAPE_LIKE_INTEGERS : PLAIN_INTEGERS;
    if (accepts_integers(sampler, arena, source, (interval){1, bad})) {
        if (is_shape_like(source) || osh_dtype_bits(source->port->type) < 32)
            return;
        if (accepts_integers(sampler, arena, source, (interval){1, LARGEST_INDEX})) {
            accepts_integers(sampler, arena, source, (interval){1, PLAIN_INTEGERS});
            return;
        }
        good = bad, bad = LARGEST_INDEX;
    }
    while (good + 1 < bad) {
        int64_t middle = OSH_MIN((good + bad) / 2, 16 * good + 16);
        *(accepts_integers(sampler, arena, source, (interval){0, middle}) ? &good : &bad) = middle;
    }
}

static bool accepts_sizes(osh_sampler *sampler, osh_arena *arena) {
    if (sampler->accepted && accepts(sampler, arena))
        return true;
    int count = sampler->inputs.count;
    const input *before = OSH_COPY(arena, input, sampler->inputs.items, count);
    bool has_integers = false;
    OSH_EACH (source, sampler->inputs)
        has_integers |= is_integer(source->port->type) && !source->is_mask;
    for (int constant = 1; constant >= !has_integers; constant--) {
        OSH_EACH (source, sampler->inputs)
            source->integers = (interval){constant, constant + 1};
        if (!accepts(sampler, arena))
            continue;
        OSH_EACH (source, sampler->inputs)
            if (is_integer(source->port->type) && !source->is_mask && !source->port->has_default)
                widen(sampler, arena, source);
        return true;
    }
    for (int i = 0; i < count; i++)
        sampler->inputs.items[i] = before[i];
    return false;
}

// Sizes that were tried before are skipped: refused, or already checked.
static bool play_round(osh_sampler *sampler, osh_arena *arena) {
    for (int variant = 0; osh_choose_sizes(&sampler->symbols, sampler->round, variant); variant++) {
        const char *label = sampler->sample.label = label_sizes(sampler);
        if (osh_name_get(&sampler->tried, label))
            continue;
        *osh_name_slot(sampler->arena, &sampler->tried, label) = sampler;
        if (accepts_sizes(sampler, arena))
            return true;
    }
    return false;
}

bool osh_next_sample(osh_sampler *sampler, osh_arena *arena, osh_sample *sample) {
    sampler->attempt = NULL;
    bool found = false;
    for (; !found && sampler->round < (sampler->symbols.count ? OSH_SAMPLE_ROUNDS : POSITIVE_ROUND + 1);
         sampler->round++)
        found = play_round(sampler, arena);
    sampler->accepted += found;
    if (!sampler->accepted)
        osh_fail(arena, "the original accepts none of the inputs that were made up, so give some with -i; %s",
                 sampler->refusal);
    *sample = sampler->sample;
    return found;
}
