#pragma once

#include "cpu/half.h"

using __nv_bfloat16 = fastfuzzy::BFloat16;
