// What a sanitized build overlooks in MPI, which leaks and copies past the end of a network address.
#include "runtime/transport/transports.h"

#include <sanitizer/asan_interface.h>

#ifdef __SANITIZE_ADDRESS__
#pragma GCC visibility push(default)

// Once MPI is loaded, the leak checker cannot name functions and so cannot suppress by name.
int __lsan_is_turned_off(void) {
    return osh_is_mpi_launched();
}

const char *__asan_default_suppressions(void) {
    return "interceptor_via_fun:MPIDI_UCX_comm_addr_exchange\n";
}

#pragma GCC visibility pop
#endif
