cmake_minimum_required(VERSION 3.22)
project(plait LANGUAGES CXX)

set(PLAIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as thread or address,undefined")
option(PLAIT_WIDE_BASELINE "Give the baseline kernels AVX-512's 16 lanes, to test that width anywhere")
option(PLAIT_NATIVE_TESTS "Build the programs in tests/native, for ctest to run")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Threads REQUIRED)

if(PLAIT_SANITIZE)
  add_compile_options(-fsanitize=${PLAIT_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${PLAIT_SANITIZE})
  # In unrolled kernels these checks take minutes to compile. AddressSanitizer still sees pointers.
  set(kernel_options -fno-sanitize-address-use-after-scope
    -fno-sanitize=null,alignment,object-size,pointer-overflow,vptr)
else()
  set(kernel_options -O3)
endif()

# Everything that needs no Python.
file(GLOB engine_sources CONFIGURE_DEPENDS core/*/*.cpp core/backend/*/*.cpp core/ops/*/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "core/(bindings|preload)/")
add_library(engine STATIC ${engine_sources})
target_include_directories(engine PUBLIC core)
# Joining scalar loads into vectors makes them stall behind the stores that come just before.
target_compile_options(engine PUBLIC -Wall -fno-tree-slp-vectorize)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# NVRTC compiles the GPU's kernels at run time, so their source goes into the library as text.
function(read_kernels result)
  foreach(name IN LISTS ARGN)
    set(path ${PROJECT_SOURCE_DIR}/core/backend/${name}.h)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(REGEX REPLACE "#(pragma once|include)[^\n]*" "" text "${text}")
    string(APPEND joined "${text}")
  endforeach()
  set(${result} "${joined}" PARENT_SCOPE)
endfunction()
read_kernels(shared_source opcode update_rules cuda/kernels/tables cuda/kernels/block
  cuda/kernels/elements)
read_kernels(kernel_source cuda/kernels/bfloat16 cuda/kernels/elementwise cuda/kernels/moving
  cuda/kernels/lines cuda/kernels/rows cuda/kernels/product)
file(CONFIGURE OUTPUT generated/backend/cuda/sources.h @ONLY CONTENT [[
constexpr char shared_source[] = R"cuda(@shared_source@)cuda";
constexpr char kernel_source[] = R"cuda(@kernel_source@)cuda";
]])
target_include_directories(engine PRIVATE ${PROJECT_BINARY_DIR}/generated)

# Compiles one source into a table of kernels for one instruction set.
function(add_table table source name lanes)
  add_library(${table} OBJECT core/backend/cpu/${source})
  target_include_directories(${table} PRIVATE core)
  target_compile_definitions(${table} PRIVATE
    PLAIT_TABLE=${table} PLAIT_NAME="${name}" PLAIT_LANES=${lanes})
  target_compile_options(${table} PRIVATE ${kernel_options} -Wall -Wno-psabi -fno-math-errno ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()
function(add_kernels name lanes)
  add_table(${name}_kernels kernels/compiled.cpp ${name} ${lanes} -ffp-contract=fast ${ARGN})
  add_attention(${name} ${lanes} ${ARGN})
endfunction()
function(add_attention name lanes)
  add_table(attention_${name} attention/kernels.cpp ${name} ${lanes} -ffp-contract=fast ${ARGN})
endfunction()
function(add_bfloat16 name lanes)
  add_table(bfloat16_${name} narrow/bfloat16.cpp ${name} ${lanes} -ffp-contract=fast ${ARGN})
endfunction()
# With no fused multiply-adds, the integer formats give the same bits on every processor.
function(add_integers name lanes)
  add_table(integers_${name} narrow/integers.cpp ${name} ${lanes} -ffp-contract=off ${ARGN})
endfunction()

if(PLAIT_WIDE_BASELINE)
  set(baseline_lanes 16)
else()
  set(baseline_lanes 4)
endif()
add_kernels(baseline ${baseline_lanes})
add_bfloat16(baseline ${baseline_lanes})
add_integers(baseline ${baseline_lanes})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 8 -mavx2 -mfma)
  add_kernels(avx512 16 -mavx512f -mfma)
  add_attention(avx512_bf16 16 -mavx512bf16 -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_bfloat16(avx2 8 -mavx2 -mfma)
  add_bfloat16(avx512_bf16 16 -mavx512bf16 -mavx512bw -mfma)
  add_integers(avx2 8 -mavx2)
  add_integers(avx_vnni 8 -mavx2 -mavxvnni)
  add_integers(avx512_vnni 16 -mavx512vnni -mavx512bw)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_bfloat16(bfdot 4 -march=armv8.2-a+bf16)
  add_integers(dotprod 4 -march=armv8.2-a+dotprod)
endif()

# Most of a file's compile time goes on headers, so each folder compiles as one unit.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()
compile_by_folder(engine ${engine_sources})

if(PLAIT_NATIVE_TESTS)
  enable_testing()
  file(GLOB native_tests CONFIGURE_DEPENDS tests/native/*.cpp)
  foreach(source IN LISTS native_tests)
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE engine)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endif()

# Only a build through pip makes the Python module.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS core/bindings/*.cpp)
  nanobind_add_module(_core FREE_THREADED NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE engine)
  if(PLAIT_SANITIZE MATCHES address)
    # Greenlets copy these frames off the stack, and would trip on guards between their variables.
    target_compile_options(_core PRIVATE --param=asan-stack=0)
  endif()
  compile_by_folder(_core ${binding_sources})
  install(TARGETS _core LIBRARY DESTINATION plait)

  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    # It is loaded into mpirun, which has no sanitizer's library.
    add_library(_loopback MODULE core/preload/loopback.cpp)
    set_target_properties(_loopback PROPERTIES PREFIX "" COMPILE_OPTIONS -Wall LINK_OPTIONS "")
    install(TARGETS _loopback LIBRARY DESTINATION plait)
  endif()
endif()
