#pragma once

#include "cpu/half.h"

using __half = fastfuzzy::Float16;
