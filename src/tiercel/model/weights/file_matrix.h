#pragma once

#include <cstdint>
#include <memory>

#include "tiercel/core/dtype.h"
#include "tiercel/core/file.h"
#include "tiercel/model/weights/layout.h"

namespace tiercel {

/// Where a row-major tensor lies in a file.
struct FileMatrix {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  DType dtype = DType::f32;
  int64_t cols = 0;
  Transposition transposition;
};

}  // namespace tiercel
