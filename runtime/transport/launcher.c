#include "runtime/transport/transports.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static bool is_open_mpi(void) {
    return getenv("OMPI_COMM_WORLD_SIZE");
}

bool osh_is_mpi_launched(void) {
    return is_open_mpi() || getenv("PMI_RANK") || getenv("PMI_PORT") || getenv("PMIX_RANK");
}

osh_message_comm *osh_open_mpi_comm(double timeout, osh_fatal_handler *on_fatal, char error[OSH_ERROR_SIZE]) {
    // The two families of MPI have different binary interfaces. Both look up their own symbols from plugins.
    const char *name = is_open_mpi() ? "libonnxshard_openmpi.so" : "libonnxshard_mpich.so";
    void *library = dlopen(name, RTLD_NOW | RTLD_GLOBAL);
    osh_join_function *join = library ? (osh_join_function *)dlsym(library, "osh_mpi_join") : NULL;
    if (!join) {
        snprintf(error, OSH_ERROR_SIZE,
                 "cannot load the transport for %s, which is built only where that is installed: %s",
                 is_open_mpi() ? "Open MPI" : "MPICH", dlerror());
        return NULL;
    }
    osh_message_comm *comm = join(timeout, on_fatal);
    if (!comm)
        snprintf(error, OSH_ERROR_SIZE, "cannot start MPI");
    return comm;
}
