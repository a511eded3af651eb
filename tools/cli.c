#include "tools/cli.h"

#include "support/text.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_LONG_OPTION = 256, HELP_COLUMN = 31, HELP_WIDTH = 100 };

typedef OSH_LIST(osh_option) option_list;

typedef struct complaint {
    osh_arena *arena;
    const char *message;
} complaint;

static void print_complaint(void *data) {
    const complaint *self = data;
    fprintf(stderr, "onnxshard: %s\n", osh_printable(self->arena, self->message));
}

void osh_complain(const char *message) {
    fflush(stdout);
    complaint self = {osh_arena_new(), message};
    if (!self.arena || osh_try(self.arena, print_complaint, &self))
        fputs("onnxshard: out of memory\n", stderr);
    osh_arena_free(self.arena);
}

_Noreturn void osh_wrong_call(const osh_arguments *arguments, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    if (arguments->origin)
        osh_fail(arguments->arena, "%s: %s", arguments->origin, message);
    osh_complain(message);
    fprintf(stderr, "usage: onnxshard %s\n", arguments->syntax->usage);
    osh_arena_free(arguments->arena);
    exit(OSH_EXIT_USAGE);
}

static option_list all_options(const osh_arguments *arguments) {
    option_list options = {0};
    for (int table = 0; table < OSH_COUNT(arguments->syntax->options); table++)
        for (const osh_option *option = arguments->syntax->options[table]; option && option->name; option++)
            OSH_PUSH(arguments->arena, &options, *option);
    OSH_PUSH(arguments->arena, &options, (osh_option){"help", 'h', NULL, "show this help"});
    return options;
}

// Goes on from the column where an option's help starts, and comes back to it on each further line.
static void print_wrapped(const char *text) {
    for (int room = HELP_WIDTH - HELP_COLUMN; (int)strlen(text) > room;) {
        const char *space = memrchr(text, ' ', (size_t)room + 1);
        if (!space)
            break;
        printf("%.*s\n%*s", (int)(space - text), text, HELP_COLUMN, "");
        text = space + 1;
    }
    puts(text);
}

static void print_help(const osh_arguments *arguments, option_list options) {
    printf("usage: onnxshard %s\n\n%s\n\noptions:\n", arguments->syntax->usage, arguments->syntax->summary);
    OSH_EACH (option, options) {
        const char *letter = option->letter ? osh_format(arguments->arena, "-%c,", option->letter) : "";
        printf("  %-3s --%-*s ", letter, HELP_COLUMN - (int)strlen("  -x, -- "),
               osh_format(arguments->arena, "%s %s", option->name, option->argument ? option->argument : ""));
        print_wrapped(option->help);
    }
}

static _Noreturn void unknown_option(const osh_arguments *arguments, option_list options, const char *word) {
    if (optopt >= FIRST_LONG_OPTION)
        osh_wrong_call(arguments, "--%s takes no value", options.items[optopt - FIRST_LONG_OPTION].name);
    word = osh_format(arguments->arena, "%.*s", (int)strcspn(word, "="), word);
    osh_guess guess = {word + strspn(word, "-")};
    OSH_EACH (option, options) {
        if (option->letter && *guess.typed == option->letter && !guess.typed[1])
            osh_wrong_call(arguments, "unknown option %s; did you mean -%c?", word, option->letter);
        osh_consider(&guess, option->name);
    }
    osh_wrong_call(arguments, "unknown option %s%s", word, osh_suggestion(arguments->arena, &guess, "--"));
}

// False if it printed the help.
static bool parse(osh_arguments *arguments, int argc, char **argv) {
    option_list options = all_options(arguments);
    struct option *table = OSH_NEW(arguments->arena, struct option, options.count + 1);
    osh_text letters = {.arena = arguments->arena};
    osh_append(&letters, ":");
    for (int i = 0; i < options.count; i++) {
        const osh_option *option = &options.items[i];
        table[i] = (struct option){option->name, option->argument != NULL, NULL, FIRST_LONG_OPTION + i};
        if (option->letter)
            osh_append(&letters, "%c%s", option->letter, option->argument ? ":" : "");
    }
    for (int code; (code = getopt_long(argc, argv, letters.bytes, table, NULL)) != -1;) {
        if (code == ':')
            osh_wrong_call(arguments, "%s needs a value", argv[optind - 1]);
        // getopt stays on a word such as -mesh until it has read all its letters.
        bool is_inside = optopt && optind < argc && argv[optind][0] == '-' && argv[optind][1] == optopt;
        if (code == '?')
            unknown_option(arguments, options, argv[is_inside ? optind : optind - 1]);
        for (int i = 0; i < options.count; i++)
            if (code == FIRST_LONG_OPTION + i || code == options.items[i].letter)
                OSH_PUSH(arguments->arena, &arguments->options,
                         (osh_given_option){options.items[i].name, optarg ? optarg : ""});
    }
    if (osh_argument(arguments, "help")) {
        print_help(arguments, options);
        return false;
    }
    arguments->operands = argv + optind;
    if (argc - optind < arguments->syntax->operand_count - arguments->syntax->optional_operands)
        osh_wrong_call(arguments, "too few arguments");
    if (argc - optind > arguments->syntax->operand_count)
        osh_wrong_call(arguments, "unexpected argument '%s'", arguments->operands[arguments->syntax->operand_count]);
    return true;
}

typedef struct execution {
    osh_arguments arguments;
    int argc;
    char **argv;
    void (*body)(const osh_arguments *);
} execution;

static void execute(void *data) {
    execution *self = data;
    if (parse(&self->arguments, self->argc, self->argv))
        self->body(&self->arguments);
    if (fflush(stdout) || ferror(stdout))
        osh_fail(self->arguments.arena, "cannot write to standard output: %s", strerror(errno));
}

int osh_execute(const osh_syntax *syntax, int argc, char **argv, void (*body)(const osh_arguments *arguments)) {
    osh_arena *arena = osh_arena_new();
    execution self = {{arena, syntax}, argc, argv, body};
    const char *error = arena ? osh_try(arena, execute, &self) : "out of memory";
    int status = error ? OSH_EXIT_FAILURE : 0;
    if (error)
        osh_complain(error);
    osh_arena_free(arena);
    return status;
}

const char *osh_argument(const osh_arguments *arguments, const char *name) {
    const char *value = NULL;
    OSH_EACH (option, arguments->options)
        if (!strcmp(option->name, name))
            value = option->value;
    return value;
}

const char *osh_required_argument(const osh_arguments *arguments, const char *name) {
    const char *value = osh_argument(arguments, name);
    if (!value || !*value)
        osh_wrong_call(arguments, "--%s is required", name);
    return value;
}

int64_t osh_integer_argument(const osh_arguments *arguments, const char *name, int64_t absent, int64_t least,
                             int64_t most) {
    const char *text = osh_argument(arguments, name);
    if (!text)
        return absent;
    int64_t value;
    if (!osh_parse_integer(text, least, most, &value))
        osh_wrong_call(arguments, "--%s takes a whole number from %" PRId64 " to %" PRId64 ", not '%s'", name, least,
                       most, text);
    return value;
}

double osh_positive_argument(const osh_arguments *arguments, const char *name, double absent) {
    const char *text = osh_argument(arguments, name);
    if (!text)
        return absent;
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value > 0))
        osh_wrong_call(arguments, "--%s takes a number above 0, not '%s'", name, text);
    return value;
}
