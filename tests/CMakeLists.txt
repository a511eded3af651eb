add_executable(random-graphs-driver EXCLUDE_FROM_ALL random_graphs/driver.c ../tools/compare.c ../tools/sanitizers.c)
target_link_libraries(random-graphs-driver osh_api osh_runtime)
find_runtime_libraries(random-graphs-driver)

add_library(plugin_provider MODULE EXCLUDE_FROM_ALL plugin_provider.c)
target_include_directories(plugin_provider SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
set_target_properties(plugin_provider PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_subdirectory(fuzz)

# Each unit/test_NAME.c is a Check program of its own.
pkg_check_modules(CHECK IMPORTED_TARGET check)
if(NOT CHECK_FOUND)
    return()
endif()
file(GLOB sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
    target_link_libraries(${name} $<TARGET_NAME_IF_EXISTS:osh_passes> $<TARGET_NAME_IF_EXISTS:osh_loaders> osh_ir
                          osh_collectives PkgConfig::CHECK)
    add_test(NAME ${name} COMMAND ${name})
    list(APPEND programs ${name})
endforeach()
set_property(TARGET test_api PROPERTY LINK_LIBRARIES onnxshard_library PkgConfig::CHECK Threads::Threads)
set_property(TARGET test_session_states PROPERTY LINK_LIBRARIES onnxshard_library onnxshard_runtime PkgConfig::CHECK m)
set_property(TARGET test_api test_session_states APPEND PROPERTY INSTALL_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
find_runtime_libraries(test_session_states)

# The tests build these against an installation. This target only tells the linter how they compile.
file(GLOB sources CONFIGURE_DEPENDS *.c ${PROJECT_SOURCE_DIR}/examples/*/*.c)
add_library(examples OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(examples SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})

target_include_directories(test_operator_page PRIVATE ${PROJECT_BINARY_DIR}/ir)
target_compile_definitions(test_operator_page PRIVATE PAGE="${PROJECT_SOURCE_DIR}/docs/operators.md")
add_custom_target(unit-tests DEPENDS ${programs} random-graphs-driver plugin_provider)
