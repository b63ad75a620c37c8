#include "tiercel/schedule/executor/step_cutter.h"

namespace tiercel {

void StepCutter::cut(const std::exception_ptr& cause) {
  const std::scoped_lock lock(mutex_);
  if (!cause_) cause_ = cause;
  is_cut_ = true;
}

std::exception_ptr StepCutter::cause() const {
  const std::scoped_lock lock(mutex_);
  return cause_;
}

}  // namespace tiercel
