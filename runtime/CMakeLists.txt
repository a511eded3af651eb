# ONNX Runtime, MPI and CUDA are loaded at run time, so only ONNX Runtime's headers and directory are needed here.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

# Lets a target dlopen ONNX Runtime and our modules. DT_RPATH, unlike DT_RUNPATH, also serves a sanitizer's dlopen.
function(find_runtime_libraries target)
    cmake_path(GET ONNXRUNTIME_LIBRARY PARENT_PATH directory)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${directory})
    target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS collectives/*.c device/*.c transport/*.c onnxruntime/operators/*.c)
list(FILTER sources EXCLUDE REGEX "/library[.]c$")
add_library(osh_collectives STATIC ${sources})
target_include_directories(osh_collectives SYSTEM PUBLIC ${ONNXRUNTIME_INCLUDE})
target_link_libraries(osh_collectives PUBLIC osh_support Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(collectives/strided_view.c PROPERTIES COMPILE_OPTIONS -O3)

add_library(onnxshard_ops SHARED onnxruntime/operators/library.c)
target_link_libraries(onnxshard_ops PRIVATE osh_collectives)

file(GLOB sources CONFIGURE_DEPENDS executor/*.c onnxruntime/*.c schedule/*.c session/*.c state/*.c)
add_library(osh_runtime STATIC ${sources})
target_link_libraries(osh_runtime PUBLIC osh_collectives osh_schema PkgConfig::JANSSON)

add_library(onnxshard_runtime SHARED $<TARGET_OBJECTS:osh_runtime>)
target_link_libraries(onnxshard_runtime PRIVATE osh_collectives osh_schema PkgConfig::JANSSON)
find_runtime_libraries(onnxshard_runtime)

# One transport for each family of MPI that is installed.
function(add_mpi_transport name package)
    pkg_check_modules(${name} QUIET ${package})
    if(${name}_FOUND)
        add_library(onnxshard_${name} MODULE transport/mpi/transport.c transport/mpi/watchdogs.c)
        find_library(${name}_MPI mpi PATHS ${${name}_LIBRARY_DIRS} ${${name}_LIBDIR} NO_DEFAULT_PATH REQUIRED)
        target_include_directories(onnxshard_${name} SYSTEM PRIVATE ${${name}_INCLUDE_DIRS})
        target_link_libraries(onnxshard_${name} PRIVATE ${${name}_MPI} Threads::Threads)
        install(TARGETS onnxshard_${name} LIBRARY DESTINATION lib)
    endif()
endfunction()
add_mpi_transport(mpich mpich)
add_mpi_transport(openmpi ompi-c)

if(ONNXSHARD_CUDA)
    add_subdirectory(cuda)
endif()
