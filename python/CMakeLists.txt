# What a wheel holds beside the Python files: the executable, the libraries, and the libraries that they need in turn.
# ONNX Runtime, MPI and CUDA come from where the wheel is installed.
add_custom_target(wheel-contents)
foreach(target onnxshard onnxshard_library onnxshard_runtime onnxshard_ops onnxshard_mpich onnxshard_openmpi
               onnxshard_cuda)
    if(TARGET ${target})
        add_dependencies(wheel-contents ${target})
        set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/../lib INSTALL_RPATH_USE_LINK_PATH OFF)
        set_property(TARGET ${target} PROPERTY SOVERSION) # a wheel cannot hold links
        install(TARGETS ${target} RUNTIME DESTINATION bin COMPONENT wheel LIBRARY DESTINATION lib COMPONENT wheel)
    endif()
    if(TARGET ${target} AND target MATCHES mpi)
        set_property(TARGET ${target} PROPERTY INSTALL_RPATH $ORIGIN/../../../..) # the Python environment's lib
    endif()
endforeach()

get_target_property(libonnx ONNX::onnx LOCATION)
cmake_path(GET libonnx PARENT_PATH dependencies)
install(CODE "set(dependencies \"${dependencies}\")" COMPONENT wheel)
install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "$<TARGET_FILE:onnxshard>" DIRECTORIES "${dependencies}"
         PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|m|dl|rt|pthread)\\.so.*)$"
         RESOLVED_DEPENDENCIES_VAR libraries CONFLICTING_DEPENDENCIES_PREFIX conflicts)
    set(copied "")
    foreach(library IN LISTS libraries conflicts_FILENAMES)
        cmake_path(GET library FILENAME name)
        if(EXISTS "${dependencies}/${name}" AND NOT name MATCHES onnxshard)
            file(COPY_FILE "${dependencies}/${name}" "${CMAKE_INSTALL_PREFIX}/lib/${name}")
            list(APPEND copied ${name})
        endif()
    endforeach()
]] COMPONENT wheel)
install(SCRIPT licenses.cmake COMPONENT wheel)
