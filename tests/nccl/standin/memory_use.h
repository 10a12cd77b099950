// The memory that the living processes of this run hold on a device.
#pragma once

#include <cstddef>
#include <map>

std::map<int, size_t> bytes_by_process(int device);
size_t bytes_used(int device);
