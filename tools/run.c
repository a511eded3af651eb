#include "runtime/state/safetensors.h"
#include "runtime/transport/transport.h"
#include "support/provider.h"
#include "support/sort.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/data_files.h"
#include "tools/launch.h"

#include <stdlib.h>
#include <unistd.h>

enum { MOST_REPEATS = 10000000 };

static void run(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *from = osh_required_argument(arguments, "inputs"), *to = osh_required_argument(arguments, "outputs");
    int64_t repeats = osh_integer_argument(arguments, "repeat", 0, 1, MOST_REPEATS);
    osh_session *session = osh_launch(arguments, arguments->operands[0]);
    if (!session)
        return;
    int input_count = osh_session_input_count(session), output_count = osh_session_output_count(session);
    const osh_value_info *ports = osh_session_get_ports(session);
    const osh_datum *inputs = osh_read_inputs(arena, from, ports, input_count);
    osh_datum *outputs = OSH_NEW(arena, osh_datum, output_count);
    const osh_manifest *folder = osh_session_get_manifest(session);
    const char *checkpoint = osh_format(arena, "%s/" OSH_CHECKPOINT_FILE, folder->path);
    bool is_trained = folder->input_count > folder->model_inputs && !access(checkpoint, F_OK);
    double *seconds = OSH_NEW(arena, double, repeats + 1); // the first call only warms up
    for (int64_t call = 0; call <= repeats; call++) {
        const char *error = is_trained ? osh_session_restore(session, checkpoint) : NULL;
        double start = osh_read_clock();
        error = error ? error : osh_session_run(session, inputs, outputs, 0);
        seconds[call] = osh_read_clock() - start;
        if (error)
            osh_fail(arena, "%s", error);
    }
    osh_write_data(arena, to, "output", ports + input_count, outputs, output_count);
    if (repeats) {
        qsort(++seconds, (size_t)repeats, sizeof *seconds, osh_compare_doubles);
        double median = 1e3 * (seconds[(repeats - 1) / 2] + seconds[repeats / 2]) / 2;
        printf("median %.*f ms\n", median < 1 ? 3 : median < 10 ? 2 : 1, median);
        const char *provider = osh_argument(arguments, "provider");
        if (provider && osh_parse_provider(provider) == OSH_PROVIDER_CUDA)
            printf("CUDA graph: %s\n", osh_session_get_graph_status(session));
    }
}

int osh_run_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"inputs", 'i', "INPUTS", "folder of input_0.pb, input_1.pb, ..., or a .npz file"},
        {"outputs", 'o', "OUTPUTS", "folder for output_0.pb, output_1.pb, ..."},
        {"repeat", 0, "R", "after the first call, time R more and print their median"},
        {0}};
    static const osh_syntax syntax = {
        "run DIR -i INPUTS -o OUTPUTS [options]",
        "Runs the ranks in DIR on whole inputs: as threads, or one per process under mpirun.\n\n"
        "  onnxshard run ranks -i inputs -o outputs\n"
        "  mpirun -n 4 onnxshard run ranks -i inputs.npz -o outputs --threads 8 --repeat 20",
        1,
        {options, osh_launch_options}};
    return osh_execute(&syntax, argc, argv, run);
}
