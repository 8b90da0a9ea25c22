# Builds the one extension module that FASTFUZZY_MODULE names. setup.py configures each on its own,
# so that a broken CUDA toolkit cannot cost the user the CPU kernels.
cmake_minimum_required(VERSION 3.24)
project(fastfuzzy LANGUAGES CXX)

set(FASTFUZZY_MODULE cpu CACHE STRING "cpu, cpu_avx2, cpu_avx512 or cuda")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# A build without isolation may lack pybind11, but torch ships the same headers.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import importlib.util, pathlib
spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).with_name("include") if spec else "", end="")]]
  OUTPUT_VARIABLE PYBIND11_INCLUDE)
if(NOT PYBIND11_INCLUDE)
  message(FATAL_ERROR "pybind11 is missing. Run `pip install pybind11`.")
endif()
include_directories(csrc)
include_directories(SYSTEM "${PYBIND11_INCLUDE}")

if(FASTFUZZY_MODULE STREQUAL "cuda")
  enable_language(CUDA)
  Python_add_library(_cuda MODULE WITH_SOABI csrc/cuda/module.cpp csrc/cuda/device.cu
                     csrc/cuda/pmean.cu csrc/cuda/connective.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                         CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  return()
endif()

# On macOS a second OpenMP runtime beside torch's own ends the process.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()
add_compile_options(-Wall -Wextra -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Interleaves the unrolled power functions, which otherwise wait on their own latency.
  add_compile_options(-fschedule-insns -fsched-pressure)
endif()

# Each instruction set is a module of its own. Within one, the linker could give portable code a
# copy of an inline function that the processor cannot run.
set(cpu_avx2_FLAGS -mavx2 -mfma -mf16c)
set(cpu_avx512_FLAGS ${cpu_avx2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                     -mprefer-vector-width=512)
add_compile_options(${${FASTFUZZY_MODULE}_FLAGS})
add_compile_definitions(FF_MODULE=_${FASTFUZZY_MODULE})
Python_add_library(_${FASTFUZZY_MODULE} MODULE WITH_SOABI csrc/cpu/float32.cpp
                   csrc/cpu/float64.cpp csrc/cpu/module.cpp csrc/cpu/kernels.cpp
                   csrc/cpu/conditions.cpp csrc/cpu/tape.cpp csrc/cpu/tape_binding.cpp)
