#include "cpu/kernels_in.h"

template struct fastfuzzy::KernelsIn<float>;
